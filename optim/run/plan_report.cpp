#include "optim/run/plan_report.h"

#include <nlohmann/json.hpp>
#include <numeric>
#include <set>

#include "models/hf/config.h"
#include "optim/run/checkpointing.h"
#include "optim/run/run_results.h"
#include "placement/policy/auto_policy.h"
#include "placement/trace/usage.h"
#include "runtime/base/units.h"

namespace spillway {
namespace {

constexpr std::array kPathNames = {"resident",      "carried",  "streamed",      "cpu",
                                   "disk_streamed", "disk_cpu", "cpu_in_halves", "cpu_later"};
constexpr std::array kRecomputeNames = {"nothing", "norms and gating", "those and the MLP's first product",
                                        "those and the attention's first product", "everything"};
constexpr std::array kStreamRoles = {"compute",     "uploads",           "downloads",  "the CPU's update",
                                     "collectives", "layer collectives", "disk reads", "disk writes"};

// What the reports say, worked out once.
struct Figures {
  Figures(const Blueprint& blueprint, const Plan& plan) : busy(busy_seconds(plan)), stalls(stall_seconds(plan)) {
    const ChunkLayout& layout = blueprint.step().layout();
    for (const Parameter& parameter : blueprint.step().graph().parameters()) {
      for (const TensorInfo& part : parameter.parts) {
        parameters += element_count(part.shape);
        trainable += parameter.trainable ? element_count(part.shape) : 0;
      }
    }
    int64_t sliced = 0;
    for (const Slice& slice : layout.slices) sliced += slice.elements;
    for (size_t i = 0; i < layout.slices.size(); ++i) {
      path_shares[static_cast<int>(plan.placement.slices[i])] +=
          static_cast<double>(layout.slices[i].elements) / static_cast<double>(sliced);
    }
    for (const Buffer& buffer : plan.schedule.program.buffers) {
      if (buffer.persistent() || buffer.outlasts_step)
        homes[static_cast<int>(buffer.home)][static_cast<int>(buffer.kind)] += buffer.bytes;
    }
    for (size_t i = 0; i < layout.chunks.size(); ++i) {
      if (plan.placement.chunks[i].retained)
        retained_bytes += layout.chunks[i].shards * layout.chunks[i].weight_bytes();
    }
    tokens_a_second =
        static_cast<double>(blueprint.step().options().batch * blueprint.step().sequence_length()) / plan.step_seconds;
    const double stalled = std::reduce(stalls.begin(), stalls.end());
    bound_by = kStreamRoles[stalled < 0.1 * plan.step_seconds ? 0 : std::ranges::max_element(stalls) - stalls.begin()];

    constexpr double kSecondsADay = 86400;
    written_a_day =
        std::llround(static_cast<double>(moved_bytes(plan, kDiskWriteStream)) * kSecondsADay / plan.step_seconds);

    const Settings& options = blueprint.options();
    export_bytes =
        options.no_save
            ? 0
            : parameters * size_of(options.export_dtype.value_or(configured_dtype(blueprint.model().files().config())));
    if (options.lora_rank > 0 && !options.no_save && !writes_merged_model(blueprint))
      export_bytes = trainable * size_of(DType::kFp32);
    checkpoint_bytes = run_checkpoint_bytes(blueprint);
  }

  int64_t parameters = 0;
  int64_t trainable = 0;
  std::array<double, kPathNames.size()> path_shares{};
  ByTier<BytesByKind> homes{};  // Of what lasts from one step to the next.
  int64_t retained_bytes = 0;
  std::array<double, kStreams> busy;
  std::array<double, kStreams> stalls;
  double tokens_a_second = 0;
  std::string bound_by;
  int64_t written_a_day = 0;  // To the spill file.

  int64_t export_bytes = 0;
  int64_t checkpoint_bytes = 0;
};

std::string bytes_or_dash(int64_t bytes) { return bytes == 0 ? "-" : format_bytes(bytes); }

std::string describe_activations(const Placement& placement) {
  std::string text;
  for (int level = 0; level < std::ssize(kRecomputeNames); ++level) {
    const auto count = std::ranges::count(placement.blocks, static_cast<Recompute>(level), &ActivationPlan::recompute);
    if (count > 0)
      text += fmt::format("{}{} blocks recompute {}", text.empty() ? "" : "; ", count, kRecomputeNames[level]);
  }
  if (const auto dropped = std::ranges::count_if(placement.blocks, &ActivationPlan::drops_output); dropped > 0)
    text += fmt::format("; {} keep not even their output", dropped);
  if (const int64_t tokens = placement.blocks.front().slice_tokens; tokens > 0)
    text += fmt::format("; all but attention takes {} tokens at a time", with_commas(tokens));
  const auto offloaded = std::ranges::count_if(placement.blocks, &ActivationPlan::offload);
  return offloaded == 0 ? text : fmt::format("{}; {} blocks send what they keep to the host", text, offloaded);
}

std::string describe_order(const Placement& placement) {
  if (placement.order.together == 1) return "";
  return fmt::format(" and {} through each layer together", placement.micro_batch * placement.order.together);
}

std::string describe_mesh(const Blueprint& blueprint) {
  const Mesh& mesh = blueprint.step().graph().mesh();
  if (mesh.ranks() == 1) return "";
  const std::optional<int> zero = blueprint.options().zero;
  return fmt::format("Ranks: {} = {} data x {} tensor{} x {} pipeline{}; {}. Memory and placement are one rank's\n",
                     mesh.ranks(), mesh.size(Group::kData), mesh.size(Group::kTensor),
                     mesh.splits_tokens() ? " (and sequence)" : "", mesh.size(Group::kPipeline),
                     mesh.size(Group::kExpert) > 1 ? fmt::format(", experts over {}", mesh.size(Group::kExpert)) : "",
                     zero ? fmt::format("ZeRO-{}", *zero) : "sharded state and gradients");
}

std::string describe_slow_paths(const Graph& graph) {
  std::set<std::string> paths;
  for (const Node& node : graph.nodes()) paths.insert(node.op->slow_path());
  std::string text;
  for (const std::string& path : paths) text += path.empty() ? "" : fmt::format("Slow path: {}\n", path);
  return text;
}

std::string describe_update(const Blueprint& blueprint, const Figures& figures) {
  if (!blueprint.step().defers_update()) {
    const double later = figures.path_shares[static_cast<int>(UpdatePath::kHostLater)];
    if (later == 0) return "during the backward pass";
    return fmt::format("during the backward pass, but the CPU does {:.0f}% under the next forward pass", 100 * later);
  }
  const bool in_halves = figures.path_shares[static_cast<int>(UpdatePath::kHostInHalves)] > 0;
  return fmt::format("under the next forward pass{}", in_halves ? ", but the CPU stores its moments later" : "");
}

std::string describe_disk(const Blueprint& blueprint, const Plan& plan, const Figures& figures) {
  if (blueprint.problem().budget.disk == 0) return "";
  if (plan.footprint.disk == 0) return "\nOffloaded to the disk: nothing";
  std::string homes;
  for (const BufferKind kind : {BufferKind::kWeight, BufferKind::kGradient, BufferKind::kState}) {
    const int64_t bytes = peak_contents(plan, Space::kDisk)[static_cast<int>(kind)];
    if (bytes > 0) homes += fmt::format("{}{} {}", homes.empty() ? "" : ", ", name_of(kind), format_bytes(bytes));
  }
  const DiskRates& rates = blueprint.machine().rates.disk;
  return fmt::format("\nOffloaded to the disk: {} ({}), read at {:.3g} GB/s and written at {:.3g}; {} TB written a day",
                     format_bytes(plan.footprint.disk), homes, rates.read_bytes / 1e9, rates.write_bytes / 1e9,
                     format_rate(static_cast<double>(figures.written_a_day) / 1e12));
}

std::string summary(const Blueprint& blueprint, const Plan& plan, const Figures& figures) {
  const Settings& options = blueprint.options();
  const auto& [resident, carried, streamed, on_cpu, disk_streamed, disk_on_cpu, in_halves, later] = figures.path_shares;
  return describe_mesh(blueprint) + describe_slow_paths(blueprint.step().graph()) +
         fmt::format(
             "Model: {} parameters, {} trainable; {} weights, {} gradients\n"
             "Device: {}{}; {} of its memory and {} of the host's\n"
             "Step: {} sequences of {} tokens, {} at a time{}; about {}, {} tokens/s, bound by {}\n"
             "Placement ({}): optimizer state {:.0f}% on the device, {:.0f}% streamed through it, {:.0f}% on the CPU; "
             "{}",
             with_commas(figures.parameters),
             figures.trainable == figures.parameters ? "all" : with_commas(figures.trainable),
             name_of(*options.precision), name_of(*options.grad_dtype), blueprint.machine().name,
             blueprint.machine().estimated ? " (estimated from its data sheet)" : "",
             format_bytes(plan.footprint.device), format_bytes(plan.footprint.host), blueprint.step().options().batch,
             blueprint.step().sequence_length(), plan.placement.micro_batch, describe_order(plan.placement),
             format_seconds(plan.step_seconds), with_commas(std::llround(figures.tokens_a_second)), figures.bound_by,
             options.placement == PolicyKind::kAuto ? "auto" : "static", 100 * resident,
             100 * (carried + streamed + disk_streamed), 100 * (on_cpu + disk_on_cpu + in_halves + later),
             options.keep_gathered
                 ? "all weights stay on the device (--keep-gathered), whatever the weight fractions say"
                 : fmt::format("{} of weights on the host", format_bytes(figures.homes[1][0]))) +
         describe_disk(blueprint, plan, figures);
}

std::string memory_table(const Blueprint& blueprint, const Plan& plan, const Figures& figures) {
  const std::array peaks = {peak_contents(plan, Space::kDevice), peak_contents(plan, Space::kHost)};
  std::string text;
  const auto row = [&](std::string_view name, const std::string& device, const std::string& host,
                       const std::string& device_home = "", const std::string& host_home = "") {
    std::string line = fmt::format("  {:<18}{:>14}{:>14}{:>18}{:>16}", name, device, host, device_home, host_home);
    text += line.erase(line.find_last_not_of(' ') + 1) + "\n";
  };
  row("", "device's peak", "host's peak", "home on device", "home on host");
  for (int kind = 0; kind <= static_cast<int>(BufferKind::kWorkspace); ++kind) {
    row(name_of(static_cast<BufferKind>(kind)), bytes_or_dash(peaks[0][kind]), bytes_or_dash(peaks[1][kind]),
        bytes_or_dash(figures.homes[0][kind]), bytes_or_dash(figures.homes[1][kind]));
  }
  const auto rest = [&](Space space, int64_t bytes) {
    const BytesByKind& peak = peaks[static_cast<int>(space)];
    return bytes_or_dash(bytes - std::reduce(peak.begin(), peak.begin() + static_cast<int>(BufferKind::kInput)));
  };
  const int64_t arena = plan.schedule.bytes_in(Space::kDevice);
  row("tokens and slack", rest(Space::kDevice, arena), rest(Space::kHost, plan.footprint.pinned));
  row("reserve", bytes_or_dash(plan.footprint.device - arena),
      format_bytes(plan.footprint.host - plan.footprint.pinned));
  row("in all", format_bytes(plan.footprint.device), format_bytes(plan.footprint.host));
  row("budget", format_bytes(blueprint.problem().budget.device), format_bytes(blueprint.problem().budget.host));
  return text;
}

std::string time_table(const Plan& plan, const Figures& figures) {
  std::string text = fmt::format("  {:<18}{:>14}{:>20}{:>14}\n", "", "busy", "compute waits on it", "moves");
  for (int stream = 0; stream < kStreams; ++stream) {
    if (stream >= kCollectiveStream && figures.busy[stream] == 0) continue;
    text += fmt::format("  {:<18}{:>14}{:>20}{:>14}\n", kStreamRoles[stream], format_seconds(figures.busy[stream]),
                        stream == kComputeStream ? "-" : format_seconds(figures.stalls[stream]),
                        bytes_or_dash(moved_bytes(plan, static_cast<StreamId>(stream))));
  }
  return text;
}

// Of a step's products and attention, without what is recomputed.
double model_flops(const Blueprint& blueprint, const Plan& plan) {
  Placement placement = plan.placement;
  placement.micro_batch = blueprint.step().batch();
  std::ranges::fill(placement.blocks, ActivationPlan{});
  double flops = 0;
  for (const Task& task : blueprint.step().program(placement).tasks)
    flops += task.cost.product_flops + task.cost.attention_flops;
  return flops;
}

int64_t least_device_bytes(const Blueprint& blueprint) {
  return AutoPolicy(blueprint.fixed_choices()).least_footprint(blueprint.problem()).device;
}

}  // namespace

std::string plan_summary(const Blueprint& blueprint, const Plan& plan) {
  return summary(blueprint, plan, Figures(blueprint, plan));
}

std::string plan_text(const Blueprint& blueprint, const Plan& plan) {
  const Figures figures(blueprint, plan);
  const ChunkLayout& layout = blueprint.step().layout();
  const int64_t state_bytes = peak_state_bytes(plan);
  // One of several ranks holds only a share of the parameters.
  const std::string a_parameter =
      blueprint.step().graph().mesh().ranks() > 1
          ? ""
          : fmt::format(", or {:.2f} bytes a parameter",
                        static_cast<double>(state_bytes) / static_cast<double>(figures.parameters));
  return fmt::format(
      "{}\n\nMemory\n{}"
      "  Model state in both together, with its copies: at most {}{}.\n"
      "  Pinned: {}. Disk: {} for the export, and about {} for each checkpoint.\n"
      "  The least device budget with --placement auto is {}.\n\n"
      "Predicted time a step\n{}\n"
      "Choices\n"
      "  Chunks: {} of up to {} elements ({}), which leave {} unfilled; each is cut to its use\n"
      "  Update: {}; {:.0f}% of the state is uploaded ahead, during the backward pass\n"
      "  Offloaded or sharded weights: {} stay on the device for their backward pass; up to {} copies run ahead\n"
      "  Activations: {}\n",
      summary(blueprint, plan, figures), memory_table(blueprint, plan, figures), format_bytes(state_bytes), a_parameter,
      format_bytes(plan.footprint.pinned), format_bytes(figures.export_bytes), format_bytes(figures.checkpoint_bytes),
      format_bytes_flag(least_device_bytes(blueprint)), time_table(plan, figures), layout.chunks.size(),
      with_commas(layout.chunk_size), blueprint.options().chunk_size ? "given" : "searched",
      with_commas(blueprint.step().chunk_waste()), describe_update(blueprint, figures),
      100 * figures.path_shares[static_cast<int>(UpdatePath::kCarried)], format_bytes(figures.retained_bytes),
      plan.placement.prefetch, describe_activations(plan.placement));
}

namespace {

nlohmann::ordered_json stage_json(const Blueprint& blueprint, const Plan& plan) {
  const Figures figures(blueprint, plan);
  nlohmann::ordered_json json = {{"machine", blueprint.machine().name},
                                 {"estimated", blueprint.machine().estimated},
                                 {"parameters", figures.parameters},
                                 {"device_bytes", plan.footprint.device},
                                 {"host_bytes", plan.footprint.host},
                                 {"pinned_bytes", plan.footprint.pinned},
                                 {"disk_bytes", plan.footprint.disk},
                                 {"disk_written_bytes_a_day", figures.written_a_day},
                                 {"state_bytes", peak_state_bytes(plan)},
                                 {"export_bytes", figures.export_bytes},
                                 {"checkpoint_bytes", figures.checkpoint_bytes},
                                 {"min_device_bytes", least_device_bytes(blueprint)},
                                 {"step_seconds", plan.step_seconds},
                                 {"tokens_per_second", figures.tokens_a_second},
                                 {"model_flops", model_flops(blueprint, plan)},
                                 {"matrix_rate", blueprint.machine().rates.product_flops},
                                 {"bound_by", figures.bound_by},
                                 {"micro_batch", plan.placement.micro_batch},
                                 {"layer_major", plan.placement.order.together},
                                 {"prefetch", plan.placement.prefetch},
                                 {"chunk_size", blueprint.step().layout().chunk_size},
                                 {"chunk_waste", blueprint.step().chunk_waste()}};
  for (size_t path = 0; path < kPathNames.size(); ++path)
    json["update_shares"][kPathNames[path]] = figures.path_shares[path];
  for (const Tier& row : kTiers) {
    const Space space = row.space;
    const std::string tier(row.name);
    const BytesByKind peak = peak_contents(plan, space);
    for (int kind = 0; kind < kBufferKinds; ++kind) {
      const std::string name(name_of(static_cast<BufferKind>(kind)));
      json["peak_contents"][tier][name] = peak[kind];
      json["homes"][tier][name] = figures.homes[static_cast<int>(space)][kind];
    }
  }
  for (int stream = 0; stream < kStreams; ++stream) {
    const std::string name(name_of(static_cast<StreamId>(stream)));
    json["busy_seconds"][name] = figures.busy[stream];
    json["stall_seconds"][name] = figures.stalls[stream];
  }
  return json;
}

// Ranks fill the machines in order, and each stage is a run of ranks.
std::vector<int64_t> host_bytes_of_machines(std::span<const StagePlan> stages) {
  const Blueprint& first = *stages.front().blueprint;
  const int ranks = first.step().graph().mesh().ranks();
  std::vector<int64_t> totals(ceil_div(ranks, first.host().ranks));
  for (int rank = 0; rank < ranks; ++rank) {
    totals[rank / first.host().ranks] += stages[rank / (ranks / stages.size())].plan.footprint.host;
  }
  return totals;
}

}  // namespace

std::string machines_text(std::span<const StagePlan> stages) {
  const Blueprint& first = *stages.front().blueprint;
  if (first.step().graph().mesh().ranks() == 1) return "";
  const Blueprint::Host& host = first.host();
  const std::vector<int64_t> totals = host_bytes_of_machines(stages);
  std::string text = fmt::format("\nHost memory of each machine, which {} ranks share\n", host.ranks);
  for (size_t begin = 0, end = 0; begin < totals.size(); begin = end) {
    while (end < totals.size() && totals[end] == totals[begin]) ++end;
    text += fmt::format(
        "  {}: {} {} {}\n",
        end - begin == 1 ? fmt::format("Machine {}", begin) : fmt::format("Machines {} to {}", begin, end - 1),
        format_bytes(totals[begin]), totals[begin] > host.bytes ? "in all, which is more than its" : "of",
        format_bytes(host.bytes));
  }
  return text;
}

std::string plan_json(const Blueprint& blueprint, const Plan& plan) {
  return stage_json(blueprint, plan).dump(2) + "\n";
}

std::string plan_json(std::span<const StagePlan> stages) {
  nlohmann::ordered_json json = stage_json(*stages.front().blueprint, stages.front().plan);
  for (const auto& [blueprint, plan] : stages.size() > 1 ? stages : stages.first(0)) {
    const nlohmann::ordered_json stage = stage_json(*blueprint, plan);
    for (const char* key : {"device_bytes", "host_bytes", "pinned_bytes", "disk_bytes", "disk_written_bytes_a_day",
                            "state_bytes", "min_device_bytes", "step_seconds"}) {
      json[key] = std::max(json[key], stage[key]);
    }
    json["tokens_per_second"] = std::min(json["tokens_per_second"], stage["tokens_per_second"]);
    json["stages"].push_back(stage);
  }
  json["ranks_a_machine"] = stages.front().blueprint->host().ranks;
  json["machine_host_bytes"] = host_bytes_of_machines(stages);
  return json.dump(2) + "\n";
}

}  // namespace spillway

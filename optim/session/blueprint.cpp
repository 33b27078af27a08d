#include "optim/session/blueprint.h"

#include <algorithm>

#include "optim/session/machine_profile.h"
#include "optim/session/mesh_shape.h"
#include "optim/session/probe.h"
#include "optim/session/smaller_runs.h"
#include "placement/cost/cards.h"
#include "placement/cost/rank_share.h"
#include "placement/policy/auto_policy.h"
#include "placement/policy/choices.h"
#include "runtime/base/units.h"
#include "runtime/host/cache_folder.h"
#include "runtime/host/gpu_memory.h"
#include "runtime/host/heap.h"

namespace spillway {
namespace {

constexpr int64_t kFixedMicroBatchTokens = 4096;  // A micro-batch, where budgets may not decide it.
constexpr int kMostSequencesIn16Bits = 16;

PolicyKind policy_of(const Settings& options) {
  const bool has_fraction =
      options.shard_param_frac || options.offload_optim_frac || options.offload_param_frac || options.offload_disk_frac;
  if (has_fraction && options.placement == PolicyKind::kAuto) {
    refuse("--placement auto chooses the fractions itself; leave out either it or the --*-frac flags");
  }
  return options.placement.value_or(has_fraction ? PolicyKind::kStatic : PolicyKind::kAuto);
}

int ranks_of(const Settings& options, const World& world, Blueprint::Purpose purpose) {
  if (purpose == Blueprint::Purpose::kPlan) return options.nproc.value_or(1);
  if (options.nproc.value_or(world.size()) != world.size()) refuse("this command runs on one rank; leave out --nproc");
  return world.size();
}

int first_of_stage(const MeshShape& shape, int stage) { return stage * (shape.ranks / shape.pipeline); }

int64_t warmup_steps(const Settings& options, int64_t total_steps) {
  if (!options.warmup) return total_steps * 3 / 100;
  // Rounded up, as transformers does, but not for the sake of a share's binary error.
  const double steps = *options.warmup < 1 ? *options.warmup * static_cast<double>(total_steps) : *options.warmup;
  return static_cast<int64_t>(std::ceil(steps - 1e-6));
}

FixedChoices choices_fixed_by(const Settings& options, const TrainingStep& step) {
  FixedChoices fixed{.micro_batch = options.micro_batch,
                     .prefetch = options.prefetch,
                     .keep_gathered = options.keep_gathered,
                     .together = options.layer_major};
  if (options.layer_major > 1 && options.pp > 1) refuse("--layer-major does not go with --pp; leave it out");
  if (options.layer_major > 1 && options.deterministic && blocks_share_gradients(step.graph())) {
    refuse(
        "--layer-major would sum a tied embedding's gradient in another order, which --deterministic forbids; leave "
        "out one");
  }
  // Stages plan apart but must cut the batch alike. Four micro-batches a stage keep the pipeline's bubble under a
  // fifth.
  if ((options.deterministic || options.pp > 1) && !fixed.micro_batch) {
    const int64_t most = options.pp > 1 ? step.batch() / (4 * options.pp) : step.batch();
    fixed.micro_batch =
        static_cast<int>(std::max<int64_t>(1, std::min(most, kFixedMicroBatchTokens / step.sequence_length())));
  }
  if (options.recompute != RecomputeChoice::kAuto) {
    fixed.recompute = options.recompute == RecomputeChoice::kAll ? Recompute::kAll : Recompute::kNone;
  }
  return fixed;
}

}  // namespace

Blueprint::Blueprint(Settings options, Purpose purpose, Notify notify, World* world,
                     std::shared_ptr<const SourceModel> model)
    : asked_(options),
      options_(std::move(options)),
      purpose_(purpose),
      notify_(std::move(notify)),
      world_(world != nullptr ? *world : *lone_world_),
      shape_(shape_of(options_, ranks_of(options_, world_, purpose))),
      threads_(Topology().cpus()),
      model_(std::move(model)) {
  options_.placement = policy_of(options_);
  fail_together(world_, [&] {
    if (!model_) model_ = std::make_shared<SourceModel>(options_, purpose == Purpose::kRun, notify_);
  });
  model_->complete_lora(options_);
  options_.lr = options_.lr.value_or(options_.from_scratch ? 3e-4 : 2e-5);
  options_.batch = options_.batch.value_or(kDefaultBatch);
  options_.seq_len = options_.seq_len.value_or(std::min(kDefaultSequenceLength, config().max_positions));
  config().check_sequence_length(*options_.seq_len);
  if (*options_.seq_len > config().max_positions) {
    notify_(fmt::format("warning: --seq-len {} is longer than the {} positions in the model's config",
                        *options_.seq_len, config().max_positions));
  }
  fail_together(world_, [&] { choose_machine(purpose); });
  if (backend_) measure_machine();
  fail_together(world_, [&] { choose_disk(); });
  share_machine();
  choose_budget();
  complete_precision(options_);
  step_ =
      build_step(options_, purpose == Purpose::kPlan ? first_of_stage(shape_, options_.planned_stage) : world_.rank());
  if (purpose == Purpose::kRun && world_.size() > 1) {
    groups_ = std::make_shared<Groups>(world_, step_->graph().mesh(), machine_.has_gpu);
    machine_.found_rank_reserve = groups_->warm_up(*backend_, step_->layout());
  }
}

void Blueprint::choose_machine(Purpose purpose) {
  if (purpose == Purpose::kPlan && options_.machine.empty() && options_.device == DeviceKind::kCuda &&
      !why_no_gpu().empty()) {
    notify_("There is no GPU here, so this plans for the reference machine; --machine names another.");
    options_.machine = kReferenceMachineName;
  }
  if (!options_.machine.empty()) {
    if (purpose == Purpose::kRun) refuse("--machine plans for another machine, so nothing can run with it");
    machine_ = read_machine_profile(options_.machine);
    const DeviceKind device = machine_.has_gpu ? DeviceKind::kCuda : DeviceKind::kCpu;
    if (options_.device.value_or(device) != device) {
      refuse("--machine {} describes {}, and --device names the other; leave out one", options_.machine,
             machine_.has_gpu ? "a GPU" : "a CPU");
    }
    options_.device = device;
    machine_.host_bytes = options_.machine_memory.value_or(machine_.host_bytes);
    if (machine_.has_one_memory()) machine_.device_bytes = options_.machine_memory.value_or(machine_.device_bytes);
    if (machine_.estimated) {
      notify_(fmt::format("The rates of the {} are estimates from its data sheet, with the reference machine's CPU.",
                          machine_.name));
    }
    return;
  }
  if (options_.machine_memory) refuse("--machine-memory describes a --machine; for this one, give --host-memory");
  if (!options_.device) {
    const std::string reason = why_no_gpu();
    options_.device = reason.empty() ? DeviceKind::kCuda : DeviceKind::kCpu;
    if (!reason.empty()) notify_(fmt::format("Using the CPU: {}.", reason));
  }
  const bool on_gpu = options_.device == DeviceKind::kCuda;
  backend_ = on_gpu ? make_cuda_backend(options_.deterministic, cache_folder()) : make_cpu_backend();
}

void Blueprint::measure_machine() {
  const bool has_room =
      std::min(options_.gpu_memory.value_or(kProbeBytes), options_.host_memory.value_or(kProbeBytes)) >= kProbeBytes;
  const bool measures = backend_->device().is_gpu && has_room && purpose_ == Purpose::kRun;
  const int64_t peak = peak_resident_bytes();
  machine_ = this_machine(*backend_, world_, measures ? Probing::kIfNotCached : Probing::kNever, notify_,
                          !options_.gpu_memory);
  if (measures && peak_resident_bytes() > peak) probe_peak_ = peak_resident_bytes();
  host_limit_source_ = host_memory_beside(backend_->device().memory).source;
}

void Blueprint::share_machine() {
  if (world_.size() == 1) {
    host_ = {machine_.host_bytes, backend_ ? shape_.ranks : std::min(shape_.ranks, machine_.rates.ranks_a_machine)};
    machine_ = rank_share(machine_, host_.ranks);
    return;
  }
  // A real rank's rates are its share already. All must reach the same plan, so they take the first rank's rates and
  // the least of their memories.
  host_ = {machine_.host_bytes, world_.local_size()};
  machine_.host_bytes /= host_.ranks;
  machine_.device_bytes = machine_.has_gpu ? machine_.device_bytes / world_.ranks_on_gpu() : machine_.host_bytes;
  share_disk(machine_, host_.ranks);
  machine_.disk_bytes = std::ranges::min(all_gather_value(world_, machine_.disk_bytes));
  machine_.rates.ranks_a_machine = host_.ranks;
  machine_.probed = all_gather_value(world_, int{machine_.probed}).front() != 0;
  machine_.rates = all_gather_value(world_, machine_.rates).front();
  machine_.found_abilities = common_abilities(all_gather_value(world_, machine_.abilities()));
  machine_.host_bytes = std::ranges::min(all_gather_value(world_, machine_.host_bytes));
  machine_.device_bytes = std::ranges::min(all_gather_value(world_, machine_.device_bytes));
}

// On another machine a budget simply says how large that machine is.
void Blueprint::choose_budget() {
  const auto limit = [&](std::optional<int64_t> asked, int64_t there) {
    return asked && !backend_ ? *asked : std::min(asked.value_or(there), there);
  };
  budget_ = {limit(options_.gpu_memory, machine_.device_bytes), limit(options_.host_memory, machine_.host_bytes)};
  budget_.disk = std::min(options_.disk_space.value_or(INT64_MAX), machine_.disk_bytes);
  // A disk that is full is still one, and the refusal should say so.
  if (!options_.offload_dir.empty()) budget_.disk = std::max<int64_t>(budget_.disk, 1);
  const bool resized = !backend_ && (options_.gpu_memory || options_.host_memory);
  if (machine_.shares_memory || (!machine_.has_gpu && !resized)) budget_.together = machine_.host_bytes;
  for (const auto& [flag, asked, got] : {std::tuple("--gpu-memory", options_.gpu_memory, budget_.device),
                                         std::tuple("--host-memory", options_.host_memory, budget_.host)}) {
    if (asked > got)
      notify_(fmt::format("warning: {} allows {}, but only {} is free", flag, format_bytes(*asked), format_bytes(got)));
  }
}

void Blueprint::complete_precision(Settings& options) const {
  options.precision = options.precision.value_or(machine_.has_gpu ? DType::kBf16 : DType::kFp32);
  const int rank_batch = ceil_div(*options.batch, shape_.ranks / (shape_.tensor * shape_.pipeline));
  options.grad_dtype =
      options.grad_dtype.value_or(rank_batch <= kMostSequencesIn16Bits ? *options.precision : DType::kFp32);
  if (options.grad_dtype != DType::kFp32 && options.grad_dtype != options.precision) {
    refuse("--grad-dtype {} does not go with --precision {}; use fp32 or the working type",
           name_of(*options.grad_dtype), name_of(*options.precision));
  }
}

std::unique_ptr<TrainingStep> Blueprint::build_step(const Settings& options, int rank) const {
  Graph graph =
      lay_out(shape_, rank, [&](const Mesh& mesh) { return model_->graph(options, mesh, machine_.abilities()); });
  if (options.ep > 1 && std::ranges::count(graph.parameters(), Group::kExpertData, &Parameter::replicas) == 0) {
    refuse("--ep {} splits experts, and this model has none; leave it out", options.ep);
  }
  const StepSize size = options.step_size.value_or(StepSize{*options.batch, *options.seq_len, *options.seq_len});
  return std::make_unique<TrainingStep>(
      std::move(graph), StepOptions{size.sequences, size.sequence_tokens, !options.no_master_weights,
                                    options.optimizer == OptimizerKind::kSgd ? Moments::kNone : options.moments,
                                    options.max_grad_norm, options.norm_type, options.chunk_size, options.chunk_search,
                                    options.zero, size.row_tokens, options.open_ended, size.mix});
}

FixedChoices Blueprint::fixed_choices() const { return choices_fixed_by(options_, *step_); }

Fractions Blueprint::fractions() const {
  return {options_.shard_param_frac.value_or(0), options_.offload_optim_frac.value_or(0),
          options_.offload_param_frac.value_or(0), options_.offload_disk_frac.value_or(0)};
}

// A pipeline's stages share the flags, so the remedy has to suit them all.
template <class Policy>
Placement Blueprint::choose_placement(const Policy& policy) const {
  try {
    return policy.choose(problem());
  } catch (const Refusal&) {
    if (shape_.pipeline == 1) throw;
    std::vector<std::unique_ptr<TrainingStep>> steps;
    std::vector<PlacementProblem> stages;
    for (int stage = 0; stage < shape_.pipeline; ++stage) {
      steps.push_back(build_step(options_, first_of_stage(shape_, stage)));
      stages.push_back({*steps.back(), machine_, budget_});
    }
    throw Refusal(policy.why_not(stages));
  }
}

bool Blueprint::surely_fits(Settings changed) const {
  changed.batch = options_.batch;
  changed.seq_len = changed.seq_len.value_or(*options_.seq_len);
  if (changed.step_size && changed.seq_len != options_.seq_len) {
    // Rows that are cut elsewhere are packed otherwise, so the step may now be full.
    changed.step_size = {std::max(changed.step_size->sequences, *changed.batch), *changed.seq_len, *changed.seq_len};
  }
  try {
    if (policy_of(changed) == PolicyKind::kStatic) return false;  // Its own refusal names fractions that fit.
    model_->complete_lora(changed);
    complete_precision(changed);
    for (int stage = 0; stage < shape_.pipeline; ++stage) {
      const std::unique_ptr<TrainingStep> step = build_step(changed, first_of_stage(shape_, stage));
      if (!AutoPolicy(choices_fixed_by(changed, *step)).surely_fits({*step, machine_, budget_})) return false;
    }
    return true;
  } catch (const Refusal&) {
    return false;  // The change does not go with the model or the other flags.
  }
}

// What follows a policy's refusal: where the budgets come from, and runs that keep them.
std::string Blueprint::advice() const {
  std::string text;
  if (backend_) {
    text = fmt::format("\nThis machine has {} of host memory for it, set by {}", format_bytes(host_.bytes),
                       host_limit_source_);
  }
  if (host_.ranks > 1) {
    text += fmt::format("\nBudgets are for each rank, and {} ranks share a host of {}{}", host_.ranks,
                        format_bytes(host_.bytes), backend_ ? "" : " (--machine-memory)");
  }
  std::string_view command = purpose_ == Purpose::kRun && !asked_.out.empty() ? "train" : "plan";
  if (asked_.open_ended || asked_.model.empty()) command = "";  // No command line makes such a session.
  const auto fits = [&](const Settings& changed) { return surely_fits(changed); };
  return text + disk_offer() + describe_smaller_runs(asked_, smaller_runs(asked_, options_, fits), command);
}

Plan Blueprint::plan() const {
  Placement placement;
  fail_together(world_, [&] {
    try {
      placement = options_.placement == PolicyKind::kStatic
                      ? choose_placement(StaticPolicy(fractions(), fixed_choices()))
                      : choose_placement(AutoPolicy(fixed_choices()));
    } catch (const Refusal& refusal) {
      refuse("{}.{}", refusal.what(), advice());
    }
  });
  Plan plan = make_plan(problem(), placement);
  fail_together(world_, [&] { check_disk(plan); });
  release_free_heap();  // The search may have drafted far larger programs than the one that the reserve is for.
  return plan;
}

std::unique_ptr<Session> Blueprint::make_session(Plan plan, int64_t total_steps, ExecutorOptions executor) {
  const LearningRate rate{*options_.lr, options_.lr_schedule, warmup_steps(options_, total_steps), total_steps};
  return std::make_unique<Session>(
      *backend_, *step_, machine_, std::move(plan),
      SessionOptions{{rate, options_.adam_beta1, options_.adam_beta2, options_.adam_eps, options_.weight_decay},
                     options_.loss_scale,
                     options_.seed,
                     executor,
                     notify_,
                     &world_,
                     groups_,
                     options_.offload_dir});
}

}  // namespace spillway

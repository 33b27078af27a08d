#include "optim/session/blueprint.h"

#include <algorithm>

#include "optim/session/machine_profile.h"
#include "optim/session/mesh_shape.h"
#include "optim/session/probe.h"
#include "placement/policy/auto_policy.h"
#include "runtime/base/units.h"
#include "runtime/host/cache_folder.h"

namespace spillway {
namespace {

constexpr int64_t kFixedMicroBatchTokens = 4096;  // A micro-batch, where budgets may not decide it.
constexpr int kMostSequencesIn16Bits = 16;

PolicyKind policy_of(const Settings& options) {
  const bool has_fraction = options.shard_param_frac || options.offload_optim_frac || options.offload_param_frac;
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

void complete_lora(Settings& options) {
  if (options.lora_rank == 0) {
    if (options.lora_alpha || !options.lora_target.empty()) {
      refuse("--lora-alpha and --lora-target need --lora-rank, such as 16");
    }
    return;
  }
  if (options.tp > 1) refuse("--lora-rank does not work with --tp {}; use --pp or --zero 3 instead", options.tp);
  options.lora_alpha = options.lora_alpha.value_or(2 * options.lora_rank);
  options.lr = options.lr.value_or(2e-4);
}

}  // namespace

Blueprint::Blueprint(Settings options, Purpose purpose, Notify notify, World* world,
                     std::shared_ptr<const SourceModel> model)
    : options_(std::move(options)),
      notify_(std::move(notify)),
      world_(world != nullptr ? *world : *lone_world_),
      shape_(shape_of(options_, ranks_of(options_, world_, purpose))),
      threads_(Topology().cpus()),
      model_(std::move(model)) {
  options_.placement = policy_of(options_);
  complete_lora(options_);
  options_.lr = options_.lr.value_or(options_.from_scratch ? 3e-4 : 2e-5);
  fail_together(world_, [&] {
    if (!model_) model_ = std::make_shared<SourceModel>(options_, purpose == Purpose::kRun, notify_);
  });
  options_.batch = options_.batch.value_or(kDefaultBatch);
  options_.seq_len = options_.seq_len.value_or(std::min(kDefaultSequenceLength, config().max_positions));
  config().check_sequence_length(*options_.seq_len);
  if (*options_.seq_len > config().max_positions) {
    notify_(fmt::format("warning: --seq-len {} is longer than the {} positions in the model's config",
                        *options_.seq_len, config().max_positions));
  }
  fail_together(world_, [&] { choose_machine(purpose); });
  share_machine();
  choose_budget();
  build_step(purpose);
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
    return;
  }
  if (!options_.device) {
    const std::string reason = why_no_gpu();
    options_.device = reason.empty() ? DeviceKind::kCuda : DeviceKind::kCpu;
    if (!reason.empty()) notify_(fmt::format("Using the CPU: {}.", reason));
  }
  const bool on_gpu = options_.device == DeviceKind::kCuda;
  backend_ =
      on_gpu ? make_cuda_backend(options_.deterministic, world_.local_rank(), cache_folder()) : make_cpu_backend();
  const bool has_room =
      std::min(options_.gpu_memory.value_or(kProbeBytes), options_.host_memory.value_or(kProbeBytes)) >= kProbeBytes;
  const bool measures = on_gpu && has_room && purpose == Purpose::kRun && world_.rank() == 0;
  machine_ = this_machine(*backend_, measures ? Probing::kIfNotCached : Probing::kNever, notify_);
  host_limit_source_ = host_memory_limit().source;
}

// All ranks must reach the same plan, so they take the first rank's rates and the least of their memories. A saved
// profile describes one rank's share already.
void Blueprint::share_machine() {
  if (!backend_ || shape_.ranks == 1) return;
  const bool imagined = world_.size() == 1;
  machine_.host_bytes /= imagined ? shape_.ranks : world_.local_size();
  machine_.device_bytes = machine_.has_gpu ? machine_.device_bytes / world_.ranks_on_gpu() : machine_.host_bytes;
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
  const bool resized = !backend_ && (options_.gpu_memory || options_.host_memory);
  if (!machine_.has_gpu && !resized) budget_.together = machine_.host_bytes;
  for (const auto& [flag, asked, got] : {std::tuple("--gpu-memory", options_.gpu_memory, budget_.device),
                                         std::tuple("--host-memory", options_.host_memory, budget_.host)}) {
    if (asked > got)
      notify_(fmt::format("warning: {} allows {}, but only {} is free", flag, format_bytes(*asked), format_bytes(got)));
  }
}

void Blueprint::build_step(Purpose purpose) {
  options_.precision = options_.precision.value_or(machine_.has_gpu ? DType::kBf16 : DType::kFp32);
  const int rank_batch = ceil_div(*options_.batch, shape_.ranks / (shape_.tensor * shape_.pipeline));
  options_.grad_dtype =
      options_.grad_dtype.value_or(rank_batch <= kMostSequencesIn16Bits ? *options_.precision : DType::kFp32);
  if (options_.grad_dtype != DType::kFp32 && options_.grad_dtype != options_.precision) {
    refuse("--grad-dtype {} does not go with --precision {}; use fp32 or the working type",
           name_of(*options_.grad_dtype), name_of(*options_.precision));
  }
  const int rank = purpose == Purpose::kPlan ? first_of_stage(shape_, options_.planned_stage) : world_.rank();
  Graph graph =
      lay_out(shape_, rank, [&](const Mesh& mesh) { return model_->graph(options_, mesh, machine_.abilities()); });
  if (options_.ep > 1 && std::ranges::count(graph.parameters(), Group::kExpertData, &Parameter::replicas) == 0) {
    refuse("--ep {} splits experts, and this model has none; leave it out", options_.ep);
  }
  const StepSize size = options_.step_size.value_or(StepSize{*options_.batch, *options_.seq_len, *options_.seq_len});
  step_ = std::make_unique<TrainingStep>(
      std::move(graph), StepOptions{size.sequences, size.sequence_tokens, !options_.no_master_weights,
                                    options_.optimizer == OptimizerKind::kSgd ? Moments::kNone : options_.moments,
                                    options_.max_grad_norm, options_.norm_type, options_.chunk_size,
                                    options_.chunk_search, options_.zero, size.row_tokens, options_.open_ended});
}

FixedChoices Blueprint::fixed_choices() const {
  FixedChoices fixed{
      .micro_batch = options_.micro_batch, .prefetch = options_.prefetch, .keep_gathered = options_.keep_gathered};
  // Stages plan apart but must cut the batch alike. Four micro-batches a stage keep the pipeline's bubble under a
  // fifth.
  if ((options_.deterministic || options_.pp > 1) && !fixed.micro_batch) {
    const int64_t most = options_.pp > 1 ? step_->batch() / (4 * options_.pp) : step_->batch();
    fixed.micro_batch =
        static_cast<int>(std::max<int64_t>(1, std::min(most, kFixedMicroBatchTokens / step_->sequence_length())));
  }
  if (options_.recompute != RecomputeChoice::kAuto) {
    fixed.recompute = options_.recompute == RecomputeChoice::kAll ? Recompute::kAll : Recompute::kNone;
  }
  return fixed;
}

Fractions Blueprint::fractions() const {
  return {options_.shard_param_frac.value_or(0), options_.offload_optim_frac.value_or(0),
          options_.offload_param_frac.value_or(0)};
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
      steps.push_back(std::make_unique<TrainingStep>(
          model_->graph(options_, {shape_, first_of_stage(shape_, stage)}, machine_.abilities()), step_->options()));
      stages.push_back({*steps.back(), machine_, budget_});
    }
    throw Refusal(policy.why_not(stages));
  }
}

Plan Blueprint::plan() const {
  try {
    Placement placement;
    fail_together(world_, [&] {
      placement = options_.placement == PolicyKind::kStatic
                      ? choose_placement(StaticPolicy(fractions(), fixed_choices()))
                      : choose_placement(AutoPolicy(fixed_choices()));
    });
    return make_plan(problem(), placement);
  } catch (const Refusal& refusal) {
    if (!backend_) throw;
    refuse("{}.\nThis machine has {} of host memory for it, set by {}", refusal.what(),
           format_bytes(machine_.host_bytes), host_limit_source_);
  }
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
                     &world_});
}

}  // namespace spillway

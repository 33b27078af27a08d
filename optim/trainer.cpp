#include "optim/trainer.h"

#include <algorithm>
#include <cstring>
#include <numeric>

#include "runtime/error.h"

namespace spillway {
namespace {

enum Purpose : uint8_t { kForUpdate, kForMicroBatches, kForDropout };

// The fewest rows of any table that ids or labels index.
int64_t vocabulary_of(const Graph& graph) {
  int64_t vocabulary = INT32_MAX;
  for (const Node& node : graph.nodes()) {
    const auto takes = [&](Input input) { return std::ranges::count(node.inputs, graph.input(input)) > 0; };
    if (!takes(Input::kIds) && !takes(Input::kLabels)) continue;
    for (const ValueId input : node.inputs) {
      if (input == kNoValue || graph.value(input).kind != Value::Kind::kWeight) continue;
      const Parameter& table = graph.parameter_of(input);
      if (table.parts[0].shape.size() > 1) vocabulary = std::min(vocabulary, table.rows);  // A head may have a bias.
    }
  }
  return vocabulary;
}

}  // namespace

Trainer::Trainer(Backend& backend, TrainingStep& step, const Machine& machine, Plan plan, TrainerOptions options)
    : step_(step),
      machine_(machine),
      plan_(std::move(plan)),
      options_(std::move(options)),
      vocabulary_(vocabulary_of(step.graph())),
      chunks_(backend, step.graph().parameters(), step.layout(), plan_.schedule, step.format(), options_.notify),
      executor_(backend,
                {chunks_.base(Space::kDevice), chunks_.base(Space::kHost), chunks_.pool().make_copy_stream(),
                 chunks_.pool().make_copy_stream(), plan_.schedule.instructions.size()},
                options_.executor),
      inputs_{MicroBatchInputs(plan_.schedule.program.extent, step.graph().masked_lm()),
              MicroBatchInputs(plan_.schedule.program.extent, step.graph().masked_lm())} {
  if (step.format().weights == DType::kFp16) progress_.loss_scale = {.scale = options_.loss_scale, .dynamic = true};
}

std::byte* Trainer::at_home(const Schedule& schedule, BufferId buffer) const {
  return chunks_.base(Space::kHost) + schedule.homes[buffer];
}

void Trainer::prepare_update(double gradient_factor) {
  step_.pending_update() = {update_coefficients(options_.optimizer, step_.format().moments, progress_.updates,
                                                gradient_factor, progress_.updates_before_moments),
                            step_key().with(kForUpdate)};
}

// Returns the summed loss.
double Trainer::run_micro_batches(const Schedule& schedule, std::span<const Sequence> sequences, float gradient_scale,
                                  float token_scale) {
  const Program& program = schedule.program;
  const auto size = static_cast<size_t>(plan_.placement.micro_batch);
  // The first section and the last both run, however short the step.
  const int count = std::max(static_cast<int>(ceil_div(sequences.size(), size)), std::min(program.micro_batches, 2));
  const auto fill = [&](int index) {
    const size_t first = std::min(index * size, sequences.size());
    if (index < count) inputs_[index % 2].fill(sequences.subspan(first, std::min(size, sequences.size() - first)));
  };
  fill(0);
  times_.clear();
  double loss = 0;
  balance_sum_ = 0;
  int64_t first_token = 0;
  for (int index = 0; index < count; ++index) {
    const MicroBatchInputs& inputs = inputs_[index % 2];
    std::memcpy(at_home(schedule, step_.inputs()), inputs.bytes().data(), inputs.bytes().size());
    const int section = program.sections.size() == 1 ? 0 : program.section_for(index, count);
    const Phases phases = std::exchange(update_pending_, false) ? kBothPhases : kPassPhase;
    const MicroBatch batch{program.extent,
                           inputs.tokens(),
                           inputs.row_starts(),
                           gradient_scale,
                           step_key().with(kForMicroBatches).with(index),
                           inputs.is_filler() ? 0 : token_scale,
                           &schedule == &plan_.schedule,
                           step_key().with(kForDropout),
                           first_token};
    executor_.run(schedule, section, phases, batch, [&fill, index] { fill(index + 1); });
    if (options_.executor.timed) times_.push_back({section, phases, executor_.spans()});
    const auto* losses = reinterpret_cast<const float*>(at_home(schedule, step_.losses()));
    loss = std::accumulate(losses, losses + inputs.tokens(), loss);
    if (inputs.is_filler()) continue;
    const float* balance = losses + program.extent.tokens;
    balance_sum_ = std::accumulate(balance, balance + step_.graph().balance_losses(), balance_sum_);
    first_token += inputs.tokens();
  }
  return loss;
}

StepResult Trainer::step(std::span<const Sequence> sequences) {
  if (std::ssize(sequences) > step_.batch()) {
    refuse("a step was planned for {} sequences, not {}", step_.batch(), sequences.size());
  }
  LossScale& scale = progress_.loss_scale;
  StepResult result{.learning_rate = options_.optimizer.learning_rate.after(progress_.updates),
                    .loss_scale = scale.scale,
                    .counts = count_batch(sequences, step_.sequence_length(), vocabulary_, step_.graph().masked_lm())};
  if (result.counts.targets == 0) refuse("a step needs at least one target");
  const auto targets = static_cast<double>(result.counts.targets);
  const auto tokens = static_cast<double>(result.counts.tokens);

  if (!step_.defers_update()) prepare_update(1);
  result.loss = run_micro_batches(plan_.schedule, sequences, static_cast<float>(scale.scale / targets),
                                  static_cast<float>(scale.scale / tokens)) /
                targets;
  if (const int layers = step_.graph().balance_losses(); layers > 0)
    result.balance_loss = balance_sum_ / (layers * tokens);
  const std::span shares(reinterpret_cast<const double*>(at_home(plan_.schedule, step_.norm_shares())),
                         plan_.schedule.program.buffers[step_.norm_shares()].bytes / sizeof(double));
  result.gradient_norm = step_.norm_op().norm(shares) / scale.scale;
  result.skipped = !std::isfinite(result.gradient_norm);
  last_loss_scale_ = scale.scale;

  if (result.skipped && !step_.defers_update()) {
    fail(
        "step {} has a gradient that is not finite. Without clipping, weights are updated during the backward pass, so "
        "the step cannot be skipped; a gradient norm limit above 0 allows that",
        progress_.steps + 1);
  }
  if (result.skipped) {
    scale.on_overflow();
  } else {
    update_pending_ = step_.defers_update();
    if (update_pending_) prepare_update(clip_factor(result.gradient_norm, step_.options().max_grad_norm) / scale.scale);
    ++progress_.updates;
    scale.on_finite();
  }
  ++progress_.steps;
  if (scale.hopeless()) {
    fail(
        "{} steps in a row, up to step {}, had gradients that are not finite; check the weights and lower the learning "
        "rate",
        LossScale::kMostSkipsAtLeast, progress_.steps);
  }
  return result;
}

Evaluation Trainer::evaluate(std::span<const Sequence> sequences) {
  const BatchCounts counts = count_batch(sequences, step_.sequence_length(), vocabulary_, step_.graph().masked_lm());
  state();
  // It borrows the memory that a step uses for activations.
  for (int prefetch = plan_.placement.prefetch; !evaluation_; prefetch /= 2) {
    const Draft draft({step_, machine_}, step_.evaluation_program(plan_.placement), prefetch);
    if (draft.footprint().fits({plan_.footprint.device, plan_.footprint.host})) {
      evaluation_ = make_plan(draft, machine_.rates).schedule;
    } else if (prefetch == 0) {
      fail("evaluation does not fit in the memory that was planned for training");
    }
  }
  return {run_micro_batches(*evaluation_, sequences, 1), counts.targets};
}

ChunkManager& Trainer::state() {
  if (std::exchange(update_pending_, false)) executor_.run(plan_.schedule, 0, kUpdatePhase, {});
  return chunks_;
}

std::vector<float> Trainer::gradient(const std::string& tensor) const {
  if (!update_pending_) refuse("gradients exist only between a step and its deferred update");
  std::vector<float> values(chunks_.elements(tensor));
  chunks_.read(Field::kGradient, tensor, 0, values);
  for (float& value : values) value /= static_cast<float>(last_loss_scale_);
  return values;
}

void Trainer::restore(const TrainerProgress& progress) {
  state();
  progress_ = progress;
}

}  // namespace spillway

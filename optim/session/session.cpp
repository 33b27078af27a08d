#include "optim/session/session.h"

#include <algorithm>
#include <utility>

#include "models/adapters/lora.h"
#include "optim/update/pending_update.h"
#include "placement/guest.h"
#include "runtime/base/error.h"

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
      const TensorInfo& tensor = graph.parameter_of(input).parts.front();
      // A head may have a bias, and both changes to a few rows.
      if (tensor.shape.size() == 2 && !is_adapter(tensor.name)) vocabulary = std::min(vocabulary, tensor.shape[0]);
    }
  }
  return vocabulary;
}

}  // namespace

Session::Session(Backend& backend, TrainingStep& step, const Machine& machine, Plan plan, SessionOptions options)
    : step_(step),
      machine_(machine),
      plan_(std::move(plan)),
      options_(std::move(options)),
      lone_world_(make_lone_world()),
      world_(options_.world != nullptr ? *options_.world : *lone_world_),
      groups_(options_.groups ? options_.groups
                              : std::make_shared<Groups>(world_, step.graph().mesh(), backend.device().is_gpu)),
      communicators_(groups_->connect_for(plan_.schedule.program)),
      vocabulary_(vocabulary_of(step.graph())),
      // Where closing can be done again, each pass closes in case it is the last, and so hides that work.
      closes_each_pass_(!step.options().open_ended || !on_any_rank(world_, !plan_.schedule.program.can_reopen())),
      chunks_(backend, step.graph().parameters(), step.layout(), plan_.schedule, step.format(), options_.notify,
              options_.offload_dir),
      executor_(backend,
                {{chunks_.base(Space::kDevice), chunks_.base(Space::kHost)},
                 {chunks_.pool().make_copy_stream(), chunks_.pool().make_copy_stream()},
                 plan_.schedule.instructions.size(),
                 communicators_,
                 chunks_.disk()},
                options_.executor),
      inputs_(2 * static_cast<size_t>(plan_.schedule.program.slots),
              MicroBatchInputs(plan_.schedule.program.extent, step.graph().masked_lm(), step.token_multiple())) {
  if (step.format().weights == DType::kFp16) progress_.loss_scale = {.scale = options_.loss_scale, .dynamic = true};
}

BatchCounts Session::count(std::span<const Sequence> sequences) const {
  return count_batch(sequences, {step_.sequence_length(), step_.longest_row()}, vocabulary_, step_.graph().masked_lm());
}

Phases Session::with_pending_update(Phases phases) {
  return std::exchange(update_pending_, false) ? phases | kUpdatePhase : phases;
}

void Session::check_interrupt(const PassOptions& options) const {
  if (options.interrupted && on_any_rank(world_, options.interrupted())) throw Interrupted("the pass was interrupted");
}

PassRunner Session::start_pass(const Schedule& schedule, std::span<const Sequence> sequences,
                               const PassOptions& options, MicroBatch common) {
  common.key = step_key().with(kForMicroBatches);
  common.training = options.dropout;
  common.dropout_key = step_key().with(kForDropout);
  return {{step_, schedule, executor_, chunks_.base(Space::kHost), inputs_, plan_.placement.micro_batch,
           options.log_probabilities},
          sequences,
          common,
          gradients_ ? gradients_->position : StepPosition{}};
}

// Sums in rank order, so that all ranks get the same bits.
PassResult Session::result_of(const PassRunner& pass, const BatchCounts& counts, const PassOptions& options) const {
  PassResult result{.counts = counts};
  double balance_loss = 0;
  for (const auto& [loss, balance] : all_gather_value(world_, std::array{pass.loss(), pass.balance_loss()})) {
    result.loss += loss;
    balance_loss += balance;
  }
  if (const int layers = step_.graph().balance_losses(); layers > 0 && counts.tokens > 0) {
    result.balance_loss = balance_loss / (layers * static_cast<double>(counts.tokens));
  }
  if (!options.log_probabilities) return result;
  for (const std::vector<float>& losses : all_gather_values<float>(world_, pass.token_losses())) {
    for (const float loss : losses) result.log_probabilities.push_back(0 - loss);
  }
  return result;
}

// It hides the pending update if there is room beside the gradients for that.
const Session::ForwardSchedule& Session::forward_schedule() {
  for (const bool with_update : {true, false}) {
    if (forward_ || (with_update && !leaves_updates())) continue;
    if (std::optional<Schedule> schedule = schedule_as_guest(
            {step_, machine_}, plan_, step_.forward_program(plan_.placement, with_update), with_update)) {
      forward_ = {std::move(*schedule), with_update};
    }
  }
  if (!forward_) fail("the forward pass does not fit in the memory that was planned for training");
  return *forward_;
}

PassResult Session::forward(std::span<const Sequence> sequences, const PassOptions& options) {
  const int section = gradients_ ? plan_.schedule.program.forward_section : 0;
  if (section < 0) fail("a forward pass came between a step's pass and its update");
  const BatchCounts counts = count(sequences);
  if (!gradients_ && !forward_schedule().finishes_update) state();
  forget_carried_state();
  PassRunner pass = start_pass(gradients_ ? plan_.schedule : forward_schedule().schedule, sequences, options, {});
  while (pass.micro_batches_left() > 0) {
    check_interrupt(options);
    pass.run(section, with_pending_update(kPassPhase));
  }
  return result_of(pass, counts, options);
}

void Session::run_section(PassRunner& pass, int section, Phases phases) {
  pass.run(section, phases);
  if (options_.executor.timed) times_.push_back({section, phases, executor_.spans()});
}

PassResult Session::forward_backward(std::span<const Sequence> sequences, const PassOptions& options) {
  if (!step_.options().open_ended && (gradients_ || std::ssize(sequences) > step_.options().batch)) {
    refuse("a step was planned for one pass of {} sequences, not {}", step_.options().batch,
           gradients_ ? "two" : std::to_string(sequences.size()));
  }
  const BatchCounts counts = count(sequences);
  if (counts.tokens == 0) refuse("a pass needs at least one token");
  if (!step_.defers_update()) step_.set_prompt_update(update_with(scheduled_rate(), 1));
  const double balance_share = options.balance_share.value_or(counts.weight / options.divisor);
  const double scale = progress_.loss_scale.scale;
  PassRunner pass =
      start_pass(plan_.schedule, sequences, options,
                 {.gradient_scale = static_cast<float>(scale / options.divisor),
                  .token_scale = static_cast<float>(scale * balance_share / static_cast<double>(counts.tokens))});
  const Program& program = plan_.schedule.program;
  const int last = program.last_section();
  bool opened = gradients_.has_value();
  bool closed = false;
  gradients_.reset();  // For the case that the pass does not reach its end.
  if (!opened) times_.clear();
  while (pass.micro_batches_left() > 0) {
    check_interrupt(options);
    const bool ends = closes_each_pass_ && pass.micro_batches_left() <= program.sections[last].slots;
    const int section = !std::exchange(opened, true) ? 0 : (ends ? last : 1);
    closed = section == last;
    run_section(pass, section, with_pending_update(closed ? kPassPhase | kClosingPhase : kPassPhase));
  }
  gradients_ = {pass.end()};
  if (closed) read_norm();
  return result_of(pass, counts, options);
}

void Session::read_norm() {
  const BufferId shares = step_.norm_shares();
  gradients_->norm_share = join_shares({reinterpret_cast<const double*>(chunks_.home(shares)),
                                        plan_.schedule.program.buffers[shares].bytes / sizeof(double)},
                                       step_.options().norm_type);
}

void Session::close() {
  const int last = plan_.schedule.program.last_section();
  executor_.run(plan_.schedule, last, kClosingPhase, {});
  if (options_.executor.timed) times_.push_back({last, kClosingPhase, executor_.spans()});
  read_norm();
}

// Closing loads it for the update, so it has to be done again.
void Session::forget_carried_state() {
  if (gradients_ && step_.options().open_ended && std::ranges::count(plan_.placement.slices, UpdatePath::kCarried) > 0)
    gradients_->norm_share.reset();
}

bool Session::leaves_updates() const {
  return step_.defers_update() || std::ranges::count(plan_.placement.slices, UpdatePath::kHostLater) > 0;
}

SliceUpdate Session::update_with(double learning_rate, double gradient_factor) const {
  return PendingUpdate{step_.graph().parameters(), step_.format(),
                       update_coefficients(options_.optimizer, step_.format().moments, learning_rate,
                                           progress_.updates - progress_.updates_before_moments, gradient_factor),
                       step_key().with(kForUpdate)};
}

UpdateResult Session::update(std::optional<double> learning_rate) {
  if (!gradients_) refuse("there are no gradients to update with; call forward_backward first");
  if (learning_rate && !(*learning_rate >= 0 && std::isfinite(*learning_rate)))
    refuse("the learning rate is {}; give a finite one of 0 or more", *learning_rate);
  if (learning_rate && !step_.defers_update())
    fail("this step has updated during its backward pass, at the schedule's rate");
  if (!gradients_->norm_share) close();
  const double norm_type = step_.options().norm_type;
  const double share =
      join_shares(all_gather_value(world_, *std::exchange(gradients_, std::nullopt)->norm_share), norm_type);
  LossScale& scale = progress_.loss_scale;
  UpdateResult result{norm_from_share(share, norm_type) / scale.scale, learning_rate.value_or(scheduled_rate()),
                      scale.scale};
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
    update_pending_ = leaves_updates();
    step_.set_deferred_update(update_with(
        result.learning_rate, clip_factor(result.gradient_norm, step_.options().max_grad_norm) / scale.scale));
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

StepResult Session::step(std::span<const Sequence> sequences) {
  const auto targets = static_cast<double>(count(sequences).targets);
  if (targets == 0) refuse("a step needs at least one target");
  const PassResult pass = forward_backward(sequences, {.divisor = targets, .dropout = true});
  return {update(), pass.loss / targets, pass.counts, pass.balance_loss};
}

ChunkManager& Session::state() {
  if (std::exchange(update_pending_, false)) executor_.run(plan_.schedule, 0, kUpdatePhase, {});
  forget_carried_state();
  return chunks_;
}

std::vector<float> Session::gradient(const std::string& tensor) const {
  if (!update_pending_ || !step_.defers_update()) refuse("gradients exist only between a step and its deferred update");
  std::vector<float> values(chunks_.elements(tensor));
  GatheredSource(world_, chunks_, Field::kGradient).read(tensor, 0, values);
  for (float& value : values) value /= static_cast<float>(last_loss_scale_);
  return values;
}

void Session::restore(const Progress& progress) {
  state();
  gradients_.reset();
  progress_ = progress;
}

}  // namespace spillway

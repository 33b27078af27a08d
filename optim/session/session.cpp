#include "optim/session/session.h"

#include <algorithm>
#include <cstring>
#include <numeric>

#include "optim/update/pending_update.h"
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
      const Shape& shape = graph.parameter_of(input).parts.front().shape;
      if (shape.size() == 2) vocabulary = std::min(vocabulary, shape[0]);  // A head may have a bias.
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
      groups_(world_, step.graph().mesh(), plan_.schedule.program, backend.device().is_gpu),
      vocabulary_(vocabulary_of(step.graph())),
      chunks_(backend, step.graph().parameters(), step.layout(), plan_.schedule, step.format(), options_.notify),
      executor_(backend,
                {chunks_.base(Space::kDevice), chunks_.base(Space::kHost), chunks_.pool().make_copy_stream(),
                 chunks_.pool().make_copy_stream(), plan_.schedule.instructions.size(), groups_.communicators()},
                options_.executor),
      inputs_(2 * static_cast<size_t>(plan_.schedule.program.slots),
              MicroBatchInputs(plan_.schedule.program.extent, step.graph().masked_lm(), step.token_multiple())),
      batches_(plan_.schedule.program.slots) {
  if (step.format().weights == DType::kFp16) progress_.loss_scale = {.scale = options_.loss_scale, .dynamic = true};
}

std::byte* Session::at_home(const Schedule& schedule, BufferId buffer) const {
  return chunks_.base(Space::kHost) + schedule.homes[buffer];
}

void Session::prepare_update(double gradient_factor) {
  step_.set_update(PendingUpdate{step_.graph().parameters(), step_.format(),
                                 update_coefficients(options_.optimizer, step_.format().moments, progress_.updates,
                                                     gradient_factor, progress_.updates_before_moments),
                                 step_key().with(kForUpdate)});
}

// Returns this rank's part of the summed losses.
Session::Totals Session::run_micro_batches(const Schedule& schedule, std::span<const Sequence> sequences,
                                           MicroBatch common) {
  const Program& program = schedule.program;
  const Mesh& mesh = step_.graph().mesh();
  const auto replicas = static_cast<size_t>(mesh.size(Group::kData));
  const auto replica = static_cast<size_t>(mesh.coordinate(Group::kData));
  const auto size = static_cast<size_t>(plan_.placement.micro_batch);
  const auto slots = static_cast<size_t>(program.slots);
  // Every rank runs as many sections as the busiest, and the first and the last run however short the step.
  const size_t count = std::max(ceil_div(ceil_div(sequences.size(), replicas), size * slots),
                                std::min<size_t>(program.sections.size(), 2));
  const size_t begin = sequences.size() * replica / replicas;
  for (const Sequence& earlier : sequences.first(begin)) {
    for (const Row& row : earlier) common.first_token += std::ssize(row.ids);
  }
  sequences = sequences.subspan(begin, sequences.size() * (replica + 1) / replicas - begin);

  const auto fill = [&](size_t run) {
    for (size_t index = run * slots; run < count && index < (run + 1) * slots; ++index) {
      const size_t first = std::min(index * size, sequences.size());
      inputs_[index % (2 * slots)].fill(sequences.subspan(first, std::min(size, sequences.size() - first)));
    }
  };
  fill(0);
  times_.clear();
  Totals totals;
  for (size_t run = 0; run < count; ++run) {
    for (size_t slot = 0; slot < slots; ++slot) {
      const MicroBatchInputs& inputs = inputs_[run % 2 * slots + slot];
      std::memcpy(at_home(schedule, step_.inputs()) + slot * inputs.bytes().size(), inputs.bytes().data(),
                  inputs.bytes().size());
      MicroBatch& batch = batches_[slot] = common;
      batch.extent = program.extent;
      batch.tokens = inputs.tokens();
      batch.filler_tokens = inputs.tokens() - inputs.real_tokens();
      batch.row_starts = inputs.row_starts();
      batch.key = step_key().with(kForMicroBatches).with((run * slots + slot) * replicas + replica);
      common.first_token += inputs.real_tokens();
    }
    const int section =
        program.sections.size() == 1 ? 0 : program.section_for(static_cast<int>(run), static_cast<int>(count));
    const Phases phases = std::exchange(update_pending_, false) ? kBothPhases : kPassPhase;
    executor_.run(schedule, section, phases, batches_, [&fill, run] { fill(run + 1); });
    if (options_.executor.timed) times_.push_back({section, phases, executor_.spans()});
    if (mesh.coordinate(Group::kTensor) == 0) add_losses(schedule, section, totals);
  }
  return totals;
}

// Those that this stage has written.
void Session::add_losses(const Schedule& schedule, int section, Totals& totals) const {
  const Program& program = schedule.program;
  for (int task = program.sections[section].begin; task < program.sections[section].end; ++task) {
    for (const Operand& operand : program.tasks[task].operands) {
      if (operand.buffer != step_.losses()) continue;
      const auto* losses = reinterpret_cast<const float*>(at_home(schedule, operand.buffer) + operand.offset);
      if (operand.rows == Operand::kRowAToken) {
        totals.loss = std::accumulate(losses, losses + batches_[operand.slot].tokens, totals.loss);
      } else {
        totals.balance_loss += *losses;
      }
    }
  }
}

// Adds up the losses and joins the norm's shares over the ranks, in rank order, so that all get the same bits.
Session::Totals Session::over_ranks(const Totals& mine) const {
  if (world_.size() == 1) return mine;
  Totals totals;
  for (const Totals& theirs : all_gather_value(world_, mine)) {
    totals.loss += theirs.loss;
    totals.balance_loss += theirs.balance_loss;
    totals.norm_share = join_shares(std::array{totals.norm_share, theirs.norm_share}, step_.options().norm_type);
  }
  return totals;
}

StepResult Session::step(std::span<const Sequence> sequences) {
  if (std::ssize(sequences) > step_.options().batch) {
    refuse("a step was planned for {} sequences, not {}", step_.options().batch, sequences.size());
  }
  LossScale& scale = progress_.loss_scale;
  StepResult result{.learning_rate = options_.optimizer.learning_rate.after(progress_.updates),
                    .loss_scale = scale.scale,
                    .counts = count_batch(sequences, step_.sequence_length(), vocabulary_, step_.graph().masked_lm())};
  if (result.counts.targets == 0) refuse("a step needs at least one target");
  const auto targets = static_cast<double>(result.counts.targets);

  if (!step_.defers_update()) prepare_update(1);
  const auto tokens = static_cast<double>(result.counts.tokens);
  Totals totals = run_micro_batches(plan_.schedule, sequences,
                                    {.gradient_scale = static_cast<float>(scale.scale / targets),
                                     .token_scale = static_cast<float>(scale.scale / tokens),
                                     .training = true,
                                     .dropout_key = step_key().with(kForDropout)});
  const std::span shares(reinterpret_cast<const double*>(at_home(plan_.schedule, step_.norm_shares())),
                         plan_.schedule.program.buffers[step_.norm_shares()].bytes / sizeof(double));
  totals.norm_share = join_shares(shares, step_.options().norm_type);
  totals = over_ranks(totals);
  if (const int layers = step_.graph().balance_losses(); layers > 0)
    result.balance_loss = totals.balance_loss / (layers * tokens);
  result.loss = totals.loss / targets;
  result.gradient_norm = norm_from_share(totals.norm_share, step_.options().norm_type) / scale.scale;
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

Evaluation Session::evaluate(std::span<const Sequence> sequences) {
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
  return {over_ranks(run_micro_batches(*evaluation_, sequences, {})).loss, counts.targets};
}

ChunkManager& Session::state() {
  if (std::exchange(update_pending_, false)) executor_.run(plan_.schedule, 0, kUpdatePhase, {});
  return chunks_;
}

std::vector<float> Session::gradient(const std::string& tensor) const {
  if (!update_pending_) refuse("gradients exist only between a step and its deferred update");
  std::vector<float> values(chunks_.elements(tensor));
  GatheredSource(world_, chunks_, Field::kGradient).read(tensor, 0, values);
  for (float& value : values) value /= static_cast<float>(last_loss_scale_);
  return values;
}

void Session::restore(const Progress& progress) {
  state();
  progress_ = progress;
}

}  // namespace spillway

#include "placement/step/step_builder.h"

#include <algorithm>

#include "placement/step/overlap.h"
#include "placement/step/token_slices.h"
#include "runtime/base/error.h"

namespace spillway {

StepBuilder::StepBuilder(const TrainingStep& step, const Placement& placement)
    : step_(step), layout_(step.layout()), placement_(placement) {
  const Graph& graph = step.graph();
  if (placement.chunks.size() != layout_.chunks.size() || placement.slices.size() != layout_.slices.size() ||
      placement.blocks.size() != graph.blocks().size() || placement.micro_batch < 1 || placement.prefetch < 0) {
    refuse("a placement needs a micro-batch, and an entry for each of the {} chunks, {} slices and {} blocks",
           layout_.chunks.size(), layout_.slices.size(), graph.blocks().size());
  }
  if (placement.order.together < 1 || (placement.order.together > 1 && graph.mesh().size(Group::kPipeline) > 1)) {
    refuse("a placement takes 1 or more micro-batches through a block together, and in a pipeline only 1");
  }
  program_.extent = {round_up(placement.micro_batch * step.sequence_length(), step.token_multiple()),
                     step.longest_row(), step.options().mix};
}

bool StepBuilder::defers(int slice) const {
  return step_.defers_update() || placement_.slices[slice] == UpdatePath::kHostLater;
}

bool StepBuilder::defers(const Chunk& chunk) const {
  for (int slice = chunk.first_slice; slice < chunk.end_slice; ++slice) {
    if (defers(slice)) return true;
  }
  return chunk.trainable && step_.defers_update();
}

void StepBuilder::declare_buffers(bool training) {
  const StateFormat& format = step_.format();
  for (size_t i = 0; i < layout_.chunks.size(); ++i) {
    program_.add({.name = layout_.chunks[i].name,
                  .kind = BufferKind::kWeight,
                  .bytes = layout_.chunks[i].weight_bytes(),
                  .home = placement_.chunks[i].weights,
                  .retained = training && placement_.chunks[i].retained && layout_.chunks[i].shards == 1});
  }
  for (size_t i = 0; i < layout_.chunks.size(); ++i) {
    program_.add({.name = layout_.chunks[i].name,
                  .kind = BufferKind::kGradient,
                  .bytes = layout_.chunks[i].elements * size_of(format.gradients),
                  .home = placement_.chunks[i].gradients,
                  .outlasts_step = training && defers(layout_.chunks[i])});
  }
  for (size_t i = 0; i < layout_.slices.size(); ++i) {
    program_.add({.name = layout_.chunks[layout_.slices[i].chunk].name,
                  .kind = BufferKind::kState,
                  .bytes = StatePlanes(format, layout_.slices[i].elements).bytes,
                  .home = home_of(placement_.slices[i]),
                  .carried = training && placement_.slices[i] == UpdatePath::kCarried && step_.defers_update()});
  }
  program_.add({.name = "tokens",
                .kind = BufferKind::kInput,
                .bytes = program_.slots * kInputs * input_stride(program_.extent),
                .home = Space::kHost,
                .retained = true});
  const auto add_result = [&](std::string_view name, int64_t bytes) {
    program_.add({.name = name, .kind = BufferKind::kResult, .bytes = bytes, .home = Space::kHost, .retained = true});
  };
  add_result("losses", 4 * (program_.extent.tokens + step_.graph().balance_losses()) * program_.slots);
  int64_t shares = 0;
  for (const ChunkNormOp& op : step_.norm_ops_) shares += op.shares();
  add_result("gradient norms", training ? 8 * shares : 0);
}

Weave StepBuilder::weave_of(std::vector<Pass> passes) {
  const Mesh& mesh = step_.graph().mesh();
  const std::vector<Unit> units =
      units_for(static_cast<int>(passes.size()), placement_.order, step_.stage_.first_block, step_.stage_.end_block,
                mesh.size(Group::kPipeline) - 1 - mesh.coordinate(Group::kPipeline));
  return step_.weaver_.weave(program_, std::move(passes), units);
}

Program StepBuilder::training(int most_slots) {
  const int stages = step_.graph().mesh().size(Group::kPipeline);
  const bool open_ended = step_.options().open_ended;
  program_.micro_batches = ceil_div(step_.batch(), placement_.micro_batch);
  // Closing hides only behind a pass that is not the first, so an open-ended step is priced with two.
  if (open_ended && stages == 1) program_.micro_batches = std::max(program_.micro_batches, std::min(step_.batch(), 2));
  std::vector<Round> rounds = rounds_for(program_.micro_batches, placement_.order, stages, open_ended);
  program_.rounds = 0;
  for (const Round& round : rounds) program_.rounds += round.repeats;
  if (stages > 1 && most_slots < program_.micro_batches) rounds = {{most_slots}};
  program_.slots = std::ranges::max(rounds, {}, &Round::slots).slots;

  declare_buffers(true);
  ZeroWeaver zero(step_.zero_, program_, placement_);
  PassBindings bindings = step_.bindings_;
  for (const Round& round : rounds) {
    const bool last = &round == &rounds.back();
    if (last && open_ended && rounds.size() > 1) {
      program_.forward_section = static_cast<int>(program_.sections.size());
      forward_weave(zero, true).finish_into(program_, 1, 0);
    }
    std::vector<Pass> passes;
    for (bindings.slot = 0; bindings.slot < round.slots; ++bindings.slot) {
      zero.bind(bindings);
      passes.push_back(training_pass(program_, step_.graph_, step_.stage_, bindings, placement_.blocks));
      slice_tokens(program_, passes.back(), placement_.blocks);
      if (placement_.prefetch > 0) overlap_tensor_sums(passes.back().backward, program_);
    }
    Weave weave = weave_of(std::move(passes));
    zero.add_gathers(weave, true);
    zero.add_sums(weave, last);
    if (last) add_norms(weave);
    if (&round == &rounds.front()) add_deferred_updates(weave);
    if (last && !step_.defers_update()) add_prompt_updates(weave);
    weave.finish_into(program_, round.slots, round.repeats);
  }
  return std::move(program_);
}

Weave StepBuilder::forward_weave(ZeroWeaver& zero, bool may_keep) {
  std::vector<Pass> passes;
  passes.push_back(evaluation_pass(program_, step_.graph_, step_.stage_, step_.bindings_));
  slice_tokens(program_, passes.back(), placement_.blocks);
  Weave weave = weave_of(std::move(passes));
  zero.add_gathers(weave, may_keep);
  return weave;
}

Program StepBuilder::forward(bool with_update) {
  declare_buffers(false);
  ZeroWeaver zero(step_.zero_, program_, placement_);
  Weave weave = forward_weave(zero, false);
  if (with_update) add_deferred_updates(weave);
  weave.finish_into(program_);
  return std::move(program_);
}

// For each chunk, the first and the last task that touches its own weights or gradients.
std::vector<std::pair<int, int>> StepBuilder::chunk_uses(Weave& weave) const {
  const auto chunks = static_cast<int>(layout_.chunks.size());
  std::vector<std::pair<int, int>> uses(chunks, {-1, -1});
  for (int position = 0; position < weave.size(); ++position) {
    for (const Operand& operand : weave.tasks()[position].operands) {
      if (operand.buffer == kNoBuffer || operand.buffer >= layout_.state(0)) continue;
      auto& [first, last] = uses[operand.buffer % chunks];
      if (first < 0) first = position;
      last = position;
    }
  }
  return uses;
}

// For each chunk, or -1.
std::vector<int> StepBuilder::first_gradient_writes(Weave& weave) const {
  const auto chunks = static_cast<int>(layout_.chunks.size());
  std::vector<int> first(chunks, -1);
  for (int position = weave.size() - 1; position >= 0; --position) {
    for (const Operand& operand : weave.tasks()[position].operands) {
      if (operand.buffer >= chunks && operand.buffer < 2 * chunks) first[operand.buffer - chunks] = position;
    }
  }
  return first;
}

Task StepBuilder::update_task(int index, Phases phases, UpdatePart part) {
  const Slice& slice = layout_.slices[index];
  const StatePlanes planes(step_.format(), slice.elements);
  const auto state = [&](Access access, int64_t begin, int64_t end) {
    return Operand{begin < end ? layout_.state(index) : kNoBuffer, access, begin, end - begin};
  };
  std::vector<Operand> operands = {
      flat_operand(layout_.gradients(slice.chunk), Access::kRead, step_.format().gradients, slice.elements,
                   slice.offset),
      flat_operand(layout_.weights(slice.chunk), Access::kUpdate, step_.format().weights, slice.elements, slice.offset),
      state(Access::kUpdate, 0, part == UpdatePart::kWhole ? planes.bytes : planes.moments[0])};
  if (part != UpdatePart::kWhole)
    operands.push_back(
        state(part == UpdatePart::kMoments ? Access::kUpdate : Access::kRead, planes.moments[0], planes.bytes));
  if (part == UpdatePart::kMoments) operands[1] = operands[2] = {};
  const UpdateOp& op = phases == kUpdatePhase ? step_.deferred_ops_[kUpdateParts * index + static_cast<int>(part)]
                                              : step_.prompt_ops_[index];
  Task task = make_task(program_, op, std::move(operands));
  task.site = site_of(placement_.slices[index]);
  task.phases = phases;
  return task;
}

// Updates that need no copy run first and free their gradients; carried state leads, so that it can leave at once.
// Streamed state is spread over the forward pass, to keep the link busy from the start. The rest runs just in time.
void StepBuilder::add_deferred_updates(Weave& weave) {
  const std::vector<std::pair<int, int>> uses = chunk_uses(weave);
  const std::vector<int> overwritten = first_gradient_writes(weave);
  // Only a training program carries state, and the disk changes nothing in the order.
  std::vector<UpdatePath> paths = placement_.slices;
  for (int index = 0; index < std::ssize(paths); ++index) {
    if (paths[index] == UpdatePath::kCarried && !program_.buffers[layout_.state(index)].carried)
      paths[index] = UpdatePath::kStreamed;
    if (paths[index] == UpdatePath::kDiskStreamed) paths[index] = UpdatePath::kStreamed;
    if (site_of(paths[index]) == Space::kHost) paths[index] = UpdatePath::kHost;
  }
  const auto streamed = std::ranges::count(paths, UpdatePath::kStreamed);
  int64_t streamed_so_far = 0;
  for (const UpdatePath path :
       {UpdatePath::kHost, UpdatePath::kCarried, UpdatePath::kResident, UpdatePath::kStreamed}) {
    for (int index = 0; index < std::ssize(layout_.slices); ++index) {
      if (paths[index] != path || !defers(index)) continue;
      const int chunk = layout_.slices[index].chunk;
      const ChunkPlacement& homes = placement_.chunks[chunk];
      int position = uses[chunk].first;
      const int64_t turn = path == UpdatePath::kStreamed ? ++streamed_so_far * weave.turn() / streamed : 0;
      if (path != UpdatePath::kHost && homes.weights == Space::kDevice && homes.gradients == Space::kDevice) {
        position = std::min(position, static_cast<int>(turn));
      }
      const bool in_halves = placement_.slices[index] == UpdatePath::kHostInHalves && overwritten[chunk] >= 0 &&
                             step_.format().moments == Moments::kFp32;
      weave.before(position, update_task(index, kUpdatePhase, in_halves ? UpdatePart::kWeights : UpdatePart::kWhole));
      if (in_halves) weave.before(overwritten[chunk], update_task(index, kUpdatePhase, UpdatePart::kMoments));
    }
  }
}

// The device's slices go first, while it still has its copy of the chunk.
void StepBuilder::add_prompt_updates(Weave& weave) {
  const std::vector<std::pair<int, int>> uses = chunk_uses(weave);
  for (const bool on_host : {false, true}) {
    for (int index = 0; index < std::ssize(layout_.slices); ++index) {
      if ((site_of(placement_.slices[index]) == Space::kHost) != on_host || defers(index)) continue;
      weave.after(uses[layout_.slices[index].chunk].second, update_task(index, kClosingPhase));
    }
  }
}

void StepBuilder::add_norms(Weave& weave) {
  const auto chunks = static_cast<int>(layout_.chunks.size());
  std::vector<int> last_write(chunks, -1);
  for (int position = 0; position < weave.size(); ++position) {
    for (const Operand& operand : weave.tasks()[position].operands) {
      if (operand.buffer >= chunks && operand.buffer < 2 * chunks) last_write[operand.buffer - chunks] = position;
    }
  }
  int64_t first_share = 0;
  for (int index = 0; index < chunks; ++index) {
    const ChunkNormOp& op = step_.norm_ops_[index];
    if (op.shares() == 0) continue;
    Task norm = make_task(program_, op,
                          {flat_operand(layout_.gradients(index), Access::kRead, step_.format().gradients,
                                        layout_.chunks[index].elements),
                           {step_.norm_shares(), Access::kWrite, 8 * first_share, 8 * op.shares()}});
    norm.phases = kClosingPhase;
    // After a collective it waits a block, so that the compute stream does not.
    const int written = last_write[index];
    weave.after(weave.tasks()[written].overlaps() ? weave.one_visit_later(written) : written, std::move(norm));
    first_share += op.shares();
  }
  weave.settle();
}

}  // namespace spillway

#include "placement/step/zero.h"

#include <unordered_map>
#include <utility>

namespace spillway {

using ops::Transfer;

namespace {

// Shards travel as they are encoded, in words of the working type.
Operand weights_operand(const Chunk& chunk, BufferId buffer, Access access, int shards) {
  return flat_operand(buffer, access, chunk.encoding.type,
                      shards * chunk.weight_bytes() / size_of(chunk.encoding.type));
}

}  // namespace

ZeroOps::ZeroOps(const Graph& graph, const ChunkLayout& layout, std::optional<int> stage)
    : graph_(graph), layout_(layout), stage_(stage) {
  for (const Transfer transfer : {Transfer::kAllReduce, Transfer::kReduceScatter, Transfer::kAllGather}) {
    for (const Group group : {Group::kData, Group::kExpertData, Group::kTensor, Group::kEnds}) {
      collectives_.try_emplace({transfer, group}, transfer, group, graph.mesh());
    }
  }
}

ZeroWeaver::ZeroWeaver(const ZeroOps& ops, Program& program, const Placement& placement)
    : ops_(ops),
      layout_(ops.layout_),
      program_(program),
      placement_(placement),
      whole_gradients_(layout_.chunks.size(), kNoBuffer),
      gathered_(layout_.chunks.size(), kNoBuffer) {}

// The two stages that share a tied tensor finish their micro-batches at different times, so they meet once a step.
bool ZeroWeaver::sums_each_micro_batch(const Chunk& chunk) const {
  return chunk.shards > 1 && ops_.stage_ != 1 && !chunk.tied;
}

Task ZeroWeaver::collective(Transfer transfer, Group group, std::vector<Operand> operands) {
  return make_task(program_, ops_.collectives_.at({transfer, group}), std::move(operands));
}

void ZeroWeaver::bind(PassBindings& bindings) {
  const bool first = micro_batches_++ == 0;
  for (int index = 0; index < std::ssize(layout_.chunks); ++index) {
    const Chunk& chunk = layout_.chunks[index];
    if (!chunk.trainable) continue;
    const bool fresh = first || sums_each_micro_batch(chunk);
    if (fresh) {
      const int64_t bytes = chunk.whole_elements() * size_of(ops_.graph_.gradient_type());
      whole_gradients_[index] =
          chunk.shards == 1 ? layout_.gradients(index) : program_.add({chunk.name, BufferKind::kGradient, bytes});
      (sums_each_micro_batch(chunk) ? each_micro_batch_ : each_step_)
          .push_back({index, whole_gradients_[index], first});
    }
    for (const int parameter : chunk.parameters) {
      bindings.parameters[parameter].gradients.buffer = whole_gradients_[index];
      bindings.parameters[parameter].accumulates = !fresh;
    }
  }
}

void ZeroWeaver::add_gathers(Weave& weave, bool may_keep) {
  std::vector<int> last_visit(layout_.chunks.size(), -2);
  for (int position = 0; position < weave.size(); ++position) {
    Task& task = weave.tasks()[position];
    for (Operand& operand : task.operands) {
      const int index = operand.buffer;
      if (index == kNoBuffer || index >= std::ssize(layout_.chunks) || layout_.chunks[index].shards == 1) continue;
      const Chunk& chunk = layout_.chunks[index];
      const bool keeps = may_keep && (ops_.stage_ ? *ops_.stage_ < 3 : placement_.chunks[index].retained);
      if (gathered_[index] == kNoBuffer || (!keeps && task.visit > last_visit[index] + 1)) {
        gathered_[index] = program_.add({.name = chunk.name,
                                         .kind = BufferKind::kWeight,
                                         .bytes = chunk.shards * chunk.weight_bytes(),
                                         .gathered = true});
        weave.before(placement_.prefetch > 0 ? weave.one_visit_earlier(position) : position,
                     collective(Transfer::kAllGather, chunk.replicas,
                                {weights_operand(chunk, layout_.weights(index), Access::kRead, 1),
                                 weights_operand(chunk, gathered_[index], Access::kWrite, chunk.shards)}));
      }
      last_visit[index] = task.visit;
      operand.buffer = gathered_[index];
    }
  }
  weave.settle();
}

void ZeroWeaver::add_sums(Weave& weave, bool last_section) {
  if (ops_.graph_.mesh().ranks() == 1) return;
  std::unordered_map<BufferId, int> last_write;
  for (int position = 0; position < weave.size(); ++position) {
    for (const Operand& operand : weave.tasks()[position].operands) {
      if (operand.buffer != kNoBuffer && program_.buffers[operand.buffer].kind == BufferKind::kGradient)
        last_write[operand.buffer] = position;
    }
  }
  std::vector<Unsummed> due = std::exchange(each_micro_batch_, {});
  if (last_section) due.insert(due.end(), each_step_.begin(), each_step_.end());
  for (const Unsummed& gradients : due) {
    add_sum(weave, gradients,
            layout_.chunks[gradients.chunk].tied ? weave.size() - 1 : last_write.at(gradients.buffer));
  }
  weave.settle();
}

void ZeroWeaver::add_sum(Weave& weave, const Unsummed& gradients, int position) {
  const Chunk& chunk = layout_.chunks[gradients.chunk];
  const DType type = ops_.graph_.gradient_type();
  const auto add = [&](Task task) {
    task.phases = sums_each_micro_batch(chunk) ? kPassPhase : kClosingPhase;
    weave.after(position, std::move(task));
  };
  const auto all_reduce = [&](Group group, int64_t first, int64_t count) {
    Task task =
        collective(Transfer::kAllReduce, group, {flat_operand(gradients.buffer, Access::kUpdate, type, count, first)});
    // On the compute stream it would wait for the group's sum that runs beside it.
    if (group == Group::kTensor && placement_.prefetch > 0) task.device_stream = kLayerStream;
    add(std::move(task));
  };
  for (const int index : chunk.parameters) {
    const Parameter& parameter = ops_.graph_.parameters()[index];
    if (parameter.sharding == Sharding::kShared)
      all_reduce(Group::kTensor, layout_.places[index].offset, parameter.elements());
  }
  if (chunk.tied) all_reduce(Group::kEnds, 0, chunk.whole_elements());
  if (chunk.shards == 1) {
    if (ops_.graph_.mesh().size(chunk.replicas) > 1) all_reduce(chunk.replicas, 0, chunk.elements);
    return;
  }
  const BufferId home = layout_.gradients(gradients.chunk);
  const BufferId sum =
      gradients.first ? home : program_.add({chunk.name, BufferKind::kGradient, chunk.elements * size_of(type)});
  add(collective(Transfer::kReduceScatter, chunk.replicas,
                 {flat_operand(gradients.buffer, Access::kRead, type, chunk.whole_elements()),
                  flat_operand(sum, Access::kWrite, type, chunk.elements)}));
  if (gradients.first) return;
  // A block later, so that the compute stream does not wait for the collective.
  Task accumulate = make_task(program_, ops_.accumulate_,
                              {flat_operand(sum, Access::kRead, type, chunk.elements),
                               flat_operand(home, Access::kUpdate, type, chunk.elements)});
  accumulate.operands[1].salt = ~static_cast<uint32_t>(gradients.chunk);
  accumulate.slot = weave.tasks()[position].slot;
  weave.after(weave.one_visit_later(position), std::move(accumulate));
}

}  // namespace spillway

#include "placement/step/overlap.h"

#include <algorithm>

namespace spillway {
namespace {

bool is_tensor_sum(const Task& task) {
  const std::optional<Communication> communication = task.op->communication();
  return communication && communication->group == Group::kTensor && communication->sums;
}

bool makes_only_weight_gradients(const Task& task, const Program& program) {
  return !task.op->communication() && std::ranges::all_of(task.operands, [&](const Operand& operand) {
    if (operand.buffer == kNoBuffer || operand.access == Access::kRead) return true;
    const BufferKind kind = program.buffers[operand.buffer].kind;
    return kind == BufferKind::kGradient || kind == BufferKind::kWorkspace;
  });
}

bool must_keep_order(const Task& one, const Task& other) {
  return std::ranges::any_of(one.operands, [&](const Operand& a) {
    return a.buffer != kNoBuffer && std::ranges::any_of(other.operands, [&](const Operand& b) {
             return a.buffer == b.buffer && (a.access != Access::kRead || b.access != Access::kRead) &&
                    a.offset < b.offset + b.bytes && b.offset < a.offset + a.bytes;
           });
  });
}

}  // namespace

void overlap_tensor_sums(std::vector<Task>& backward, const Program& program) {
  auto settled = backward.begin();  // What lies before this stays there.
  for (auto sum = backward.begin(); sum != backward.end(); ++sum) {
    if (!is_tensor_sum(*sum)) continue;
    const auto end = sum + 1;
    for (auto task = sum; task != settled && (task - 1)->block == sum->block;) {
      --task;
      if (!makes_only_weight_gradients(*task, program)) continue;
      if (std::any_of(task + 1, sum + 1, [&](const Task& later) { return must_keep_order(*task, later); })) continue;
      std::rotate(task, task + 1, sum + 1);
      (--sum)->device_stream = kLayerStream;
    }
    settled = end;
    sum = end - 1;
  }
}

}  // namespace spillway

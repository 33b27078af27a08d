#include "runtime/schedule/program.h"

#include <algorithm>
#include <array>

namespace spillway {

std::string_view name_of(BufferKind kind) {
  constexpr std::array<std::string_view, kBufferKinds> kNames = {
      "weights", "gradients", "optimizer state", "activations", "workspace", "inputs", "results"};
  return kNames[static_cast<int>(kind)];
}

bool Program::can_reopen() const {
  const auto changes_state = [&](const Operand& operand) {
    if (operand.buffer == kNoBuffer || operand.access == Access::kRead) return false;
    return buffers[operand.buffer].kind == BufferKind::kGradient || buffers[operand.buffer].persistent();
  };
  return sections.size() == 3 && std::ranges::none_of(tasks, [&](const Task& task) {
           return task.phases == kClosingPhase && std::ranges::any_of(task.operands, changes_state);
         });
}

Task make_task(Program& program, const Op& op, std::vector<Operand> operands) {
  TaskShape shape{.extent = program.extent};
  for (const Operand& operand : operands) {
    if (operand.buffer == kNoBuffer) continue;
    const bool updated = operand.access == Access::kUpdate;
    const BufferKind kind = program.buffers[operand.buffer].kind;
    // An activation that is overwritten in place is listed twice, and so already counted as read.
    shape.operand_bytes += updated && kind != BufferKind::kActivation ? 2 * operand.bytes : operand.bytes;
    shape.accumulates |= updated && kind == BufferKind::kGradient;
  }
  Task task{.op = &op, .operands = std::move(operands), .cost = op.cost(shape)};
  if (op.communication().value_or(Communication{}).overlaps) task.device_stream = kCollectiveStream;
  if (const int64_t bytes = op.workspace_bytes(shape); bytes > 0) {
    task.has_workspace = true;
    task.operands.push_back({program.add({op.name(), BufferKind::kWorkspace, bytes}), Access::kWrite, 0, bytes});
  }
  return task;
}

}  // namespace spillway

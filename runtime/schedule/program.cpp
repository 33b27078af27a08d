#include "runtime/schedule/program.h"

#include <array>

namespace spillway {

std::string_view name_of(BufferKind kind) {
  constexpr std::array<std::string_view, kBufferKinds> kNames = {
      "weights", "gradients", "optimizer state", "activations", "workspace", "inputs", "results"};
  return kNames[static_cast<int>(kind)];
}

bool Program::can_reopen() const {
  if (sections.size() < 3) return false;
  std::vector<bool> used_earlier(buffers.size());
  for (int index = 0; index < std::ssize(tasks); ++index) {
    for (const Operand& operand : tasks[index].operands) {
      if (operand.buffer == kNoBuffer) continue;
      const Buffer& buffer = buffers[operand.buffer];
      if (buffer.kind == BufferKind::kInput || buffer.kind == BufferKind::kResult) continue;
      if (index < sections.back().begin) used_earlier[operand.buffer] = true;
      const bool lasts = buffer.persistent() || buffer.outlasts_step;
      if (index >= sections.back().begin && used_earlier[operand.buffer] && !lasts) return false;
      if (tasks[index].phases == kClosingPhase && operand.access != Access::kRead && lasts) return false;
    }
  }
  return true;
}

TaskShape shape_of(const Program& program, std::span<const Operand> operands) {
  TaskShape shape{.extent = program.extent};
  for (const Operand& operand : operands) {
    if (operand.buffer == kNoBuffer) continue;
    const bool updated = operand.access == Access::kUpdate;
    const BufferKind kind = program.buffers[operand.buffer].kind;
    // An activation that is overwritten in place is listed twice, and so already counted as read.
    shape.operand_bytes += updated && kind != BufferKind::kActivation ? 2 * operand.bytes : operand.bytes;
    shape.accumulates |= updated && kind == BufferKind::kGradient;
  }
  return shape;
}

Task make_task(Program& program, const Op& op, std::vector<Operand> operands) {
  const TaskShape shape = shape_of(program, operands);
  Task task{.op = &op, .operands = std::move(operands), .cost = op.cost(shape)};
  if (op.communication().value_or(Communication{}).overlaps) task.device_stream = kCollectiveStream;
  if (const int64_t bytes = op.workspace_bytes(shape); bytes > 0) {
    task.has_workspace = true;
    task.operands.push_back({program.add({op.name(), BufferKind::kWorkspace, bytes}), Access::kWrite, 0, bytes});
  }
  return task;
}

}  // namespace spillway

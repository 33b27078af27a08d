#include "placement/step/unread_results.h"

#include <algorithm>
#include <unordered_set>

namespace spillway {
namespace {

using Buffers = std::unordered_set<BufferId>;

bool skips(const Task& task) { return task.op->skips_results(); }

// A task that overwrites two of its inputs cannot repeat its work from either, so it keeps both results.
void skip_unread(Program& program, Task& task, const Buffers& read_later) {
  const bool overwrites_one = std::ranges::count(task.operands, Access::kUpdate, &Operand::access) == 1;
  for (Operand& operand : task.operands) {
    const bool is_result = operand.access == Access::kWrite || (operand.access == Access::kUpdate && overwrites_one);
    if (!is_result || read_later.contains(operand.buffer)) continue;
    Buffer& buffer = program.buffers[operand.buffer];
    if (buffer.kind != BufferKind::kActivation) continue;
    if (operand.access == Access::kWrite) buffer.bytes = 0;
    operand = {};
  }
  const size_t own = task.operands.size() - (task.has_workspace ? 1 : 0);
  task.cost = task.op->cost(shape_of(program, std::span(task.operands).first(own)));
}

}  // namespace

void skip_unread_results(Program& program, Pass& pass) {
  if (std::ranges::none_of(pass.forward, skips)) return;
  Buffers read_later;
  for (const auto* sent : {&pass.after.forward, &pass.before.backward}) {
    for (const Operand& operand : *sent) read_later.insert(operand.buffer);
  }
  for (std::vector<Task>* tasks : {&pass.backward, &pass.forward}) {
    for (auto task = tasks->rbegin(); task != tasks->rend(); ++task) {
      if (skips(*task)) skip_unread(program, *task, read_later);
      for (const Operand& operand : task->operands) {
        if (operand.access != Access::kWrite) read_later.insert(operand.buffer);
      }
    }
  }
}

}  // namespace spillway

#include "placement/step/token_slices.h"

#include <algorithm>
#include <unordered_map>
#include <utility>

namespace spillway {
namespace {

constexpr int kSaltBits = 20;  // Below these, a salt is the number of a value.

class Slicer {
 public:
  Slicer(Program& program, const Pass& pass) : program_(program) {
    for (const std::vector<Task>* tasks : {&pass.forward, &pass.backward}) {
      for (const Task& task : *tasks) count_uses(task.operands, uses_);
    }
    for (const Crossings* side : {&pass.before, &pass.after}) {
      count_uses(side->forward, uses_);
      count_uses(side->backward, uses_);
    }
  }

  std::vector<Task> cut(std::vector<Task> tasks, std::span<const ActivationPlan> blocks) {
    std::vector<Task> run;
    const auto end_run = [&] {
      if (!run.empty()) add_slices(run, blocks[run.front().block].slice_tokens);
      run.clear();
    };
    for (Task& task : tasks) {
      const bool cuts = blocks[task.block].slice_tokens > 0 && can_cut(task);
      if (!run.empty() && (task.block != run.front().block || !cuts)) end_run();
      (cuts ? run : out_).push_back(std::move(task));
    }
    end_run();
    return std::exchange(out_, {});
  }

 private:
  using Uses = std::unordered_map<BufferId, int>;

  static void count_uses(std::span<const Operand> operands, Uses& uses) {
    for (const Operand& operand : operands) ++uses[operand.buffer];
  }

  bool is(const Operand& operand, BufferKind kind) const {
    return operand.buffer != kNoBuffer && program_.buffers[operand.buffer].kind == kind;
  }

  bool can_cut(const Task& task) const {
    const auto suits = [&](const Operand& operand) {
      if (is(operand, BufferKind::kInput)) return operand.rows == Operand::kRowAToken;
      if (!is(operand, BufferKind::kActivation)) return !is(operand, BufferKind::kResult);
      return operand.rows == Operand::kRowAToken &&
             operand.bytes == program_.extent.tokens * operand.cols * size_of(operand.type);
    };
    return task.op->tokenwise() && !task.op->communication() && std::ranges::all_of(task.operands, suits);
  }

  void add_slices(std::span<const Task> run, int64_t most) {
    Uses within;
    for (const Task& task : run) count_uses(task.operands, within);
    const Extent whole = program_.extent;
    for (int64_t first = 0; first < whole.tokens; first += most) {
      const int64_t tokens = program_.extent.tokens = std::min(most, whole.tokens - first);
      std::unordered_map<BufferId, BufferId> own;  // This slice's stand-ins.
      for (const Task& task : run) {
        std::vector<Operand> operands(task.operands.begin(), task.operands.end() - (task.has_workspace ? 1 : 0));
        for (Operand& operand : operands) {
          if (is(operand, BufferKind::kGradient) && first > 0) {
            operand.access = Access::kUpdate;
            operand.salt += static_cast<uint32_t>(first / most) << kSaltBits;
          }
          if (is(operand, BufferKind::kInput)) {
            operand.offset += 4 * first;
            operand.bytes = 4 * tokens;
          }
          if (!is(operand, BufferKind::kActivation)) continue;
          const int64_t row_bytes = operand.bytes / whole.tokens;
          operand.bytes = tokens * row_bytes;
          if (within[operand.buffer] < uses_[operand.buffer]) {
            operand.offset = first * row_bytes;
            continue;
          }
          const auto [entry, is_new] = own.try_emplace(operand.buffer);
          const Buffer buffer = program_.buffers[operand.buffer];
          if (is_new) entry->second = program_.add({buffer.name, buffer.kind, buffer.bytes / whole.tokens * tokens});
          operand.buffer = entry->second;
        }
        Task& part = out_.emplace_back(make_task(program_, *task.op, std::move(operands)));
        part.block = task.block;
        part.slot = task.slot;
        part.slice = {first, tokens};
      }
    }
    program_.extent = whole;
  }

  Program& program_;
  Uses uses_;  // In the whole pass.
  std::vector<Task> out_;
};

}  // namespace

void slice_tokens(Program& program, Pass& pass, std::span<const ActivationPlan> blocks) {
  if (std::ranges::count(blocks, 0, &ActivationPlan::slice_tokens) == std::ssize(blocks)) return;
  Slicer slicer(program, pass);
  pass.forward = slicer.cut(std::move(pass.forward), blocks);
  pass.backward = slicer.cut(std::move(pass.backward), blocks);
}

}  // namespace spillway

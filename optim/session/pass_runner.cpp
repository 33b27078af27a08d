#include "optim/session/pass_runner.h"

#include <algorithm>

namespace spillway {
namespace {

int64_t tokens_in(std::span<const Sequence> sequences) {
  int64_t tokens = 0;
  for (const Sequence& sequence : sequences) {
    for (const Row& row : sequence) tokens += std::ssize(row.ids);
  }
  return tokens;
}

}  // namespace

PassRunner::PassRunner(const Context& context, std::span<const Sequence> sequences, const MicroBatch& common,
                       StepPosition start)
    : context_(context), common_(common), start_(start), all_tokens_(tokens_in(sequences)) {
  const Mesh& mesh = context.step.graph().mesh();
  const auto replicas = static_cast<size_t>(mesh.size(Group::kData));
  const auto replica = static_cast<size_t>(mesh.coordinate(Group::kData));
  const size_t begin = sequences.size() * replica / replicas;
  sequences_ = sequences.subspan(begin, sequences.size() * (replica + 1) / replicas - begin);
  micro_batches_ = ceil_div(ceil_div(sequences.size(), replicas), static_cast<size_t>(context.micro_batch));
  common_.extent = context.schedule.program.extent;
  common_.first_token = start.tokens + tokens_in(sequences.first(begin));
}

void PassRunner::fill_up_to(size_t end) {
  const auto size = static_cast<size_t>(context_.micro_batch);
  for (; filled_ < end; ++filled_) {
    const size_t first = std::min(filled_ * size, sequences_.size());
    inputs_of(filled_).fill(sequences_.subspan(first, std::min(size, sequences_.size() - first)));
  }
}

void PassRunner::run(int section, Phases phases) {
  const Program& program = context_.schedule.program;
  const Mesh& mesh = context_.step.graph().mesh();
  batches_.assign(program.sections[section].slots, {});
  fill_up_to(next_ + batches_.size());
  for (size_t slot = 0; slot < batches_.size(); ++slot) {
    const MicroBatchInputs& inputs = inputs_of(next_ + slot);
    std::ranges::copy(inputs.bytes(), home(context_.step.inputs()) + slot * inputs.bytes().size());
    MicroBatch& batch = batches_[slot] = common_;
    batch.tokens = inputs.tokens();
    batch.filler_tokens = inputs.tokens() - inputs.real_tokens();
    batch.targets = inputs.targets();
    batch.row_starts = inputs.row_starts();
    batch.key = common_.key.with((start_.micro_batches + next_ + slot) * mesh.size(Group::kData) +
                                 mesh.coordinate(Group::kData));
    common_.first_token += inputs.real_tokens();
  }
  context_.executor.run(context_.schedule, section, phases, batches_,
                        [&] { fill_up_to(std::min(micro_batches_, next_ + batches_.size() + program.slots)); });
  if (mesh.coordinate(Group::kTensor) == 0) collect(program.sections[section]);
  // Empty slots do not count, or the size of a round would change the random numbers of the step's next call.
  next_ = std::min(next_ + batches_.size(), micro_batches_);
}

// The losses that this stage has written.
void PassRunner::collect(const Section& section) {
  for (int task = section.begin; task < section.end; ++task) {
    for (const Operand& operand : context_.schedule.program.tasks[task].operands) {
      if (operand.buffer != context_.step.losses()) continue;
      const auto* losses = reinterpret_cast<const float*>(home(operand.buffer) + operand.offset);
      if (operand.rows != Operand::kRowAToken) {
        balance_loss_ += *losses;
        continue;
      }
      const MicroBatchInputs& inputs = inputs_of(next_ + operand.slot);
      for (int64_t token = 0; token < inputs.real_tokens(); ++token)
        loss_ += double{inputs.weight(token)} * losses[token];
      if (context_.keeps_losses) token_losses_.insert(token_losses_.end(), losses, losses + inputs.real_tokens());
    }
  }
}

}  // namespace spillway

#include "optim/session/logits.h"

#include <algorithm>
#include <cstring>

#include "runtime/base/error.h"
#include "runtime/base/numeric.h"

namespace spillway {
namespace {

// Of the head's node.
enum HeadInput : uint8_t { kHidden, kWeight, kLabels, kBias };

// Stands in for the head, and first leaves this rank's columns of the logits in `out`.
class KeepLogits final : public Op {
 public:
  KeepLogits(const Op& head, Matrix out) : head_(head), out_(out) {}
  std::string_view name() const override { return head_.name(); }
  std::optional<Communication> communication() const override { return head_.communication(); }

  void run(const Launch& launch) const override {
    launch.kernels.multiply({.a = launch[kHidden],
                             .b = launch[kWeight],
                             .out = out_.row_range(0, launch[kHidden].rows),
                             .transpose_b = true,
                             .bias = launch[kBias]});
    head_.run(launch);
  }

 private:
  const Op& head_;
  Matrix out_;
};

// Like evaluation, it borrows the memory that a step uses for activations.
Schedule forward_schedule(const Session& session, const Machine& machine) {
  const Plan& plan = session.plan();
  const TrainingStep& step = session.training_step();
  for (int prefetch = plan.placement.prefetch;; prefetch /= 2) {
    const Draft draft({step, machine}, step.evaluation_program(plan.placement), prefetch);
    if (draft.footprint().fits({plan.footprint.device, plan.footprint.host})) {
      return make_plan(draft, machine.rates).schedule;
    }
    if (prefetch == 0) fail("the forward pass does not fit in the memory that was planned for training");
  }
}

std::vector<float> download(Stream& stream, const Matrix& matrix) {
  std::vector<std::byte> bytes(matrix.bytes());
  std::vector<float> values(matrix.rows * matrix.cols);
  if (values.empty()) return values;
  stream.copy(bytes.data(), matrix.data, matrix.bytes());
  stream.synchronize();
  with_type(matrix.type, [&]<class T>(T) {
    for (size_t i = 0; i < values.size(); ++i) values[i] = widen(reinterpret_cast<const T*>(bytes.data())[i]);
  });
  return values;
}

// Neighbouring ranks have the columns of one sequence, in order. Those of earlier stages have none.
void append_shares(const std::vector<std::vector<float>>& shares, size_t tensor_ranks, size_t vocabulary,
                   std::vector<float>& logits) {
  for (size_t first = 0; first < shares.size(); first += tensor_ranks) {
    const auto group = std::span(shares).subspan(first, tensor_ranks);
    size_t tokens = 0;
    for (const std::vector<float>& share : group) tokens += share.size();
    tokens /= vocabulary;
    for (size_t token = 0; token < tokens; ++token) {
      for (const std::vector<float>& share : group) {
        const auto row = std::span(share).subspan(token * (share.size() / tokens), share.size() / tokens);
        logits.insert(logits.end(), row.begin(), row.end());
      }
    }
  }
}

}  // namespace

std::vector<float> gathered_logits(Session& session, Backend& backend, const Machine& machine,
                                   std::span<const Sequence> sequences) {
  const TrainingStep& step = session.training_step();
  const Graph& graph = step.graph();
  const Mesh& mesh = graph.mesh();
  const Node& head = graph.nodes().back();
  const Parameter& table = graph.parameter_of(head.inputs[kWeight]);
  const int64_t vocabulary = table.parts.front().shape[0];
  count_batch(sequences, step.sequence_length(), vocabulary, graph.masked_lm());

  const ChunkManager& chunks = session.state();
  Schedule schedule = forward_schedule(session, machine);
  const bool last_stage = mesh.coordinate(Group::kPipeline) == mesh.size(Group::kPipeline) - 1;
  Matrix share{nullptr, graph.type(), round_up(step.sequence_length(), step.token_multiple()), table.rows};
  const MemoryHold memory = last_stage ? backend.allocate(share.bytes()) : nullptr;
  share.data = memory.get();
  const KeepLogits keep(*head.op, share);
  for (Task& task : schedule.program.tasks) {
    if (task.op == head.op.get()) task.op = &keep;
  }

  const Groups groups(session.world(), mesh, schedule.program, backend.device().is_gpu);
  Executor executor(backend,
                    {chunks.base(Space::kDevice), chunks.base(Space::kHost), chunks.pool().make_copy_stream(),
                     chunks.pool().make_copy_stream(), schedule.instructions.size(), groups.communicators()},
                    {});
  const std::unique_ptr<Stream> stream = backend.make_stream();
  MicroBatchInputs inputs(schedule.program.extent, graph.masked_lm(), step.token_multiple());
  std::vector<float> logits;
  for (size_t first = 0; first < sequences.size(); first += mesh.size(Group::kData)) {
    const size_t mine = first + mesh.coordinate(Group::kData);
    inputs.fill(mine < sequences.size() ? sequences.subspan(mine, 1) : sequences.first(0));
    std::ranges::copy(inputs.bytes(), chunks.base(Space::kHost) + schedule.homes[step.inputs()]);
    const MicroBatch batch{.extent = schedule.program.extent,
                           .tokens = inputs.tokens(),
                           .row_starts = inputs.row_starts(),
                           .filler_tokens = inputs.tokens() - inputs.real_tokens()};
    executor.run(schedule, 0, kPassPhase, std::span(&batch, 1));
    const std::vector<float> values = download(*stream, share.row_range(0, last_stage ? inputs.real_tokens() : 0));
    append_shares(all_gather_values<float>(session.world(), values), mesh.size(Group::kTensor), vocabulary, logits);
  }
  return logits;
}

}  // namespace spillway

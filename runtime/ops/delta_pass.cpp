#include "runtime/ops/delta_pass.h"

#include <algorithm>
#include <functional>
#include <vector>

#include "runtime/kernels/basic.h"
#include "runtime/kernels/sums.h"
#include "runtime/kernels/workspace.h"

namespace spillway::ops {
namespace {

// Tokens of the micro-batch: whole rows, or a part of one.
struct Stretch {
  int first = 0;
  int end = 0;
  std::span<const int32_t> row_starts;
};

std::vector<Stretch> stretches_of(std::span<const int32_t> starts, int most_tokens) {
  std::vector<Stretch> stretches;
  for (size_t first = 0, end = 1; end < starts.size(); first = end++) {
    while (end + 1 < starts.size() && end - first < kMostDeltaRows && starts[end + 1] - starts[first] <= most_tokens) {
      ++end;
    }
    for (int token = starts[first]; token < starts[end]; token += most_tokens) {
      stretches.push_back({token, std::min(token + most_tokens, starts[end]), starts.subspan(first, end - first + 1)});
    }
  }
  return stretches;
}

DeltaCut cut_of(const Stretch& stretch) {
  const auto capped = [](int tokens) { return static_cast<uint8_t>(std::min(tokens, kDeltaChunk)); };
  DeltaCut cut{};
  for (size_t index = 1; index < stretch.row_starts.size(); ++index) {
    const int start = stretch.row_starts[index - 1];
    const int end = stretch.row_starts[index];
    if (start == end) continue;
    DeltaRow& row = cut.rows[cut.row_count++];
    row.first_chunk = static_cast<uint16_t>(cut.chunk_count);
    for (int token = std::max(start, stretch.first); token < std::min(end, stretch.end); token += kDeltaChunk) {
      const uint8_t length = capped(end - token);
      cut.chunks[cut.chunk_count++] = {static_cast<uint16_t>(token - stretch.first), length, capped(token - start),
                                       capped(end - token - length)};
      ++row.chunks;
    }
  }
  // A row's chunks run one after another, so a long row that began late would end alone.
  std::ranges::stable_sort(cut.rows, cut.rows + cut.row_count, std::greater(), &DeltaRow::chunks);
  return cut;
}

DeltaPiece piece_of(const DeltaPass& pass, const DeltaOperands& operands, const Stretch& stretch, Matrix mixed) {
  const int tokens = stretch.end - stretch.first;
  // Parts end at least a piece apart, and the tokens before an end have room for its state.
  const auto state_at = [&](int token) {
    return operands.states.row<float>(int64_t{token / pass.tokens_a_piece - 1} * pass.tokens_a_piece);
  };
  return {.shape = pass.shape,
          .qkv = operands.qkv.row_range(stretch.first, tokens),
          .gates = operands.gates.row_range(stretch.first, tokens),
          .weights = operands.weights,
          .mixed = mixed,
          .out = operands.out.row_range(stretch.first, tokens),
          .state_before = stretch.first > stretch.row_starts.front() ? state_at(stretch.first) : nullptr,
          .state_after = stretch.end < stretch.row_starts.back() ? state_at(stretch.end) : nullptr,
          .cut = cut_of(stretch)};
}

// The rows of the pass's own buffers.
struct Sizes {
  Sizes(const DeltaPass& pass, int64_t tokens)
      : piece(std::min<int64_t>(tokens, pass.tokens_a_piece)),
        mixed(piece + pass.shape.convolution_width - 1),
        // Enough partial sums to fill a GPU with warps that each take a head.
        partials(std::min(ceil_div<int64_t>(piece, kDeltaChunk),
                          std::max<int64_t>(4, (int64_t{1} << 19) / pass.shape.qkv_width()))),
        norm_partials(std::min<int64_t>(ceil_div<int64_t>(tokens * pass.shape.value_heads, 64), 1056)),
        state_gradient(tokens > piece ? 1 : 0) {}

  int64_t piece, mixed, partials, norm_partials, state_gradient;
};

int64_t convolution_elements(const DeltaNet& shape) { return shape.qkv_width() * shape.convolution_width; }
int64_t partial_columns(const DeltaNet& shape) {
  return round_up(convolution_elements(shape) + 2 * int64_t{shape.value_heads}, 4);
}

}  // namespace

DeltaKernels& DeltaPass::kernels_in(Kernels& kernels) const {
  if (chunked) return kernels.of<ChunkedDeltaKernels>();
  return kernels.of<PlainDeltaKernels>();
}

int64_t DeltaPass::workspace_bytes(int64_t tokens, bool backward) const {
  const Sizes sizes(*this, tokens);
  const int64_t bytes = Workspace::bytes_for(type, sizes.mixed, shape.qkv_width()) +
                        (chunked ? ChunkedDeltaKernels::workspace_bytes : PlainDeltaKernels::workspace_bytes)(
                            shape, sizes.piece, backward);
  if (!backward) return bytes;
  return bytes + Workspace::bytes_for(DType::kFp32, sizes.partials, partial_columns(shape)) +
         Workspace::bytes_for(DType::kFp32, sizes.norm_partials, shape.value_size) +
         Workspace::bytes_for(DType::kFp32, sizes.state_gradient, shape.state_elements());
}

void DeltaPass::forward(DeltaKernels& delta, const DeltaOperands& operands, std::span<std::byte> bytes) const {
  Workspace workspace(bytes);
  const Matrix mixed = workspace.take(type, Sizes(*this, operands.qkv.rows).mixed, shape.qkv_width());
  for (const Stretch& stretch : stretches_of(operands.row_starts, tokens_a_piece)) {
    const DeltaPiece piece = piece_of(*this, operands, stretch, mixed);
    delta.convolve(piece);
    delta.apply_rule(piece, workspace.rest());
  }
}

void DeltaPass::backward(Kernels& kernels, DeltaKernels& delta, const DeltaOperands& operands, const GatedNorm& norm,
                         const DeltaGradients& gradients, std::span<std::byte> bytes) const {
  const Sizes sizes(*this, operands.qkv.rows);
  Workspace workspace(bytes);
  const Matrix mixed = workspace.take(type, sizes.mixed, shape.qkv_width());
  const Matrix sums = workspace.take(DType::kFp32, sizes.partials, partial_columns(shape));
  const Matrix norm_sums = workspace.take(DType::kFp32, sizes.norm_partials, shape.value_size);
  const Matrix state_gradient = workspace.take(DType::kFp32, sizes.state_gradient, shape.state_elements());
  const int64_t taps = convolution_elements(shape);
  const DeltaWeights partials{sums.columns(0, taps), sums.columns(taps, shape.value_heads),
                              sums.columns(taps + shape.value_heads, shape.value_heads)};
  auto& basic = kernels.of<BasicKernels>();
  basic.fill(sums.data, sums.bytes(), 0);

  // The output's gradient waits where that of the values will go, which a piece writes last.
  DeltaOperands reversed = operands;
  reversed.out = gradients.of_qkv.columns(2 * shape.key_width(), shape.value_width());
  delta.gated_norm_backward(norm, {gradients.of_result, reversed.out, gradients.of_z, norm_sums});

  const std::vector<Stretch> stretches = stretches_of(operands.row_starts, tokens_a_piece);
  for (auto stretch = stretches.rbegin(); stretch != stretches.rend(); ++stretch) {
    DeltaPiece piece = piece_of(*this, reversed, *stretch, mixed);
    piece.state_gradient = state_gradient.row<float>(0);
    piece.qkv_gradient = gradients.of_qkv.row_range(stretch->first, piece.qkv.rows);
    piece.gates_gradient = gradients.of_gates.row_range(stretch->first, piece.qkv.rows);
    piece.partials = partials;
    if (const int reach = std::min(shape.convolution_width - 1, stretch->row_starts.back() - stretch->end); reach > 0) {
      basic.copy(mixed.row_range(0, reach), mixed.row_range(piece.qkv.rows, reach));
    }
    delta.convolve(piece);
    delta.apply_rule_backward(piece, workspace.rest());
    delta.convolve_backward(piece);
  }

  const auto finish = [&](Matrix terms, GradientSink sink) {
    sink.values = {sink.values.data, sink.values.type, 1, terms.cols};
    if (sink) kernels.of<SumKernels>().sum_partials(terms, sink);
  };
  finish(partials.convolution, gradients.convolution);
  finish(partials.log_rates, gradients.log_rates);
  finish(partials.step_biases, gradients.step_biases);
  finish(norm_sums, gradients.norm_weight);
}

}  // namespace spillway::ops

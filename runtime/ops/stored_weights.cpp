#include "runtime/ops/stored_weights.h"

#include <algorithm>

#include "runtime/kernels/decode.h"

namespace spillway::ops {

StoredWeights::StoredWeights(const Graph& graph, std::span<const ValueId> weights, int64_t grain, int uses)
    : grain_(grain), uses_(uses) {
  for (const ValueId weight : weights) {
    const Parameter& parameter = graph.parameter_of(weight);
    weights_.push_back({parameter.encoding, parameter.rows, parameter.cols});
  }
}

// Long pieces keep a GPU fuller. Small micro-batches are what tight budgets take, so they get short ones.
int64_t StoredWeights::rows_a_piece(const Weight& weight, const Extent& extent) const {
  if (weight.encoding.is_plain()) return weight.rows;
  const int64_t most_elements = std::min<int64_t>(extent.tokens * uses_, 8192) << 15;
  const int64_t most_rows = std::max<int64_t>(1, most_elements / (weight.cols * grain_)) * grain_;
  return std::min(weight.rows, round_up(ceil_div(weight.rows, ceil_div(weight.rows, most_rows)), grain_));
}

int64_t StoredWeights::workspace_bytes(const Extent& extent) const {
  int64_t most = 0;
  for (const Weight& weight : weights_) {
    if (weight.encoding.is_plain()) continue;
    most = std::max(most, Workspace::bytes_for(weight.encoding.type, rows_a_piece(weight, extent), weight.cols));
  }
  return most;
}

void StoredWeights::add_decoding(Cost& cost, const Extent& extent, double exposed) const {
  for (const Weight& weight : weights_) {
    if (weight.encoding.is_plain()) continue;
    const int64_t elements = weight.rows * weight.cols;
    const auto codes = static_cast<double>(weight.encoding.bytes(elements));
    const auto values = static_cast<double>(elements * size_of(weight.encoding.type));
    cost.bytes += codes + values + exposed * (values - codes);
    cost.more_launches += static_cast<double>(2 * ceil_div(weight.rows, rows_a_piece(weight, extent)) - 1);
  }
}

void StoredWeights::for_each_piece(const Launch& launch, size_t first_argument, Workspace workspace,
                                   const std::function<void(Matrix, int64_t)>& body) const {
  int64_t first_row = 0;
  for (const Weight& weight : weights_) {
    const Matrix stored = launch[first_argument++];
    const int64_t step = rows_a_piece(weight, launch.batch.extent);
    for (int64_t row = 0; row < weight.rows; row += step) {
      Matrix piece = stored;
      if (!weight.encoding.is_plain()) {
        piece = Workspace(workspace).take(stored.type, std::min(step, weight.rows - row), weight.cols);
        launch.kernels.of<DecodeKernels>().decode(weight.encoding.codes, stored.data, row * weight.cols, piece);
      }
      body(piece, first_row + row);
    }
    first_row += weight.rows;
  }
}

}  // namespace spillway::ops

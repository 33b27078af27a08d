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

StoredWeights StoredWeights::for_casts() const {
  StoredWeights cut = *this;
  cut.for_casts_ = true;
  return cut;
}

int64_t StoredWeights::rows() const {
  int64_t sum = 0;
  for (const Weight& weight : weights_) sum += weight.rows;
  return sum;
}

bool StoredWeights::decodes(const Weight& weight) const {
  return !weight.encoding.is_plain() && !(for_casts_ && weight.encoding.codes == Codes::kFp8);
}

int64_t StoredWeights::read_bytes() const {
  int64_t sum = 0;
  for (const Weight& weight : weights_)
    sum += (decodes(weight) ? Encoding::plain(weight.encoding.type) : weight.encoding).bytes(weight.rows * weight.cols);
  return sum;
}

int64_t StoredWeights::longest_piece(const Extent& extent) const {
  int64_t most = 0;
  for (const Weight& weight : weights_) most = std::max(most, rows_a_piece(weight, extent));
  return most;
}

// Long pieces keep a GPU fuller. Small micro-batches are what tight budgets take, so they get short ones.
int64_t StoredWeights::rows_a_piece(const Weight& weight, const Extent& extent) const {
  if (weight.encoding.is_plain() && !for_casts_) return weight.rows;
  const int64_t most_elements = std::min<int64_t>(extent.tokens * uses_, 8192) << 15;
  const int64_t most_rows = std::max<int64_t>(1, most_elements / (weight.cols * grain_)) * grain_;
  return std::min(weight.rows, round_up(ceil_div(weight.rows, ceil_div(weight.rows, most_rows)), grain_));
}

int64_t StoredWeights::workspace_bytes(const Extent& extent) const {
  int64_t most = 0;
  for (const Weight& weight : weights_) {
    if (!decodes(weight)) continue;
    most = std::max(most, Workspace::bytes_for(weight.encoding.type, rows_a_piece(weight, extent), weight.cols));
  }
  return most;
}

void StoredWeights::add_decoding(Cost& cost, const Extent& extent, double exposed) const {
  for (const Weight& weight : weights_) {
    if (!decodes(weight)) continue;
    const int64_t elements = weight.rows * weight.cols;
    const auto codes = static_cast<double>(weight.encoding.bytes(elements));
    const auto values = static_cast<double>(elements * size_of(weight.encoding.type));
    cost.bytes += codes + values + exposed * (values - codes);
    cost.more_launches += static_cast<double>(2 * ceil_div(weight.rows, rows_a_piece(weight, extent)) - 1);
  }
}

void StoredWeights::for_each_piece(const Launch& launch, size_t first_argument, Workspace workspace,
                                   const std::function<void(const Piece&)>& body) const {
  int64_t first_row = 0;
  for (const Weight& weight : weights_) {
    const Matrix stored = launch[first_argument++];
    const int64_t step = rows_a_piece(weight, launch.batch.extent);
    for (int64_t row = 0; row < weight.rows; row += step) {
      const int64_t rows = std::min(step, weight.rows - row);
      if (decodes(weight)) {
        const Matrix decoded = Workspace(workspace).take(stored.type, rows, weight.cols);
        launch.kernels.of<DecodeKernels>().decode(weight.encoding.codes, stored.data, row * weight.cols, decoded);
        body({decoded, first_row + row});
      } else if (weight.encoding.is_plain()) {
        body({stored.row_range(row, rows), first_row + row});
      } else {
        body({stored.row_range(0, rows), first_row + row, row * weight.cols});
      }
    }
    first_row += weight.rows;
  }
}

}  // namespace spillway::ops

#include "runtime/ops/fp8_values.h"

#include <optional>
#include <span>
#include <utility>

#include "runtime/ops/expert_path.h"
#include "runtime/ops/fp8_casts.h"

namespace spillway::ops {
namespace {

constexpr int64_t kScaleBytes = kAlignment;  // The scale comes first, and the codes stay aligned.

std::optional<Fp8Values> earlier_cast(std::span<const Node> nodes, int block, ValueId x, const Fp8Rows& rows) {
  for (auto node = nodes.rbegin(); node != nodes.rend() && node->block == block; ++node) {
    const std::optional<Fp8Casting> casting = casting_of(*node->op);
    if (casting && casting->source == x && casting->rows == rows) return casting->codes;
  }
  return std::nullopt;
}

std::optional<size_t> maker_in_block(std::span<const Node> nodes, int block, ValueId x) {
  for (auto node = nodes.rbegin(); node != nodes.rend() && node->block == block; ++node) {
    if (!node->outputs.empty() && node->outputs[0] == x) return nodes.rend() - node - 1;
  }
  return std::nullopt;
}

// `builder` is a Graph or a Backward.
template <class Builder>
Fp8Values add_values(Builder& builder, Value wide, const Fp8Rows& rows) {
  const int64_t width = wide.cols / rows.slots_a_token;
  wide.name += " in fp8";
  wide.type = DType::kBf16;
  wide.cols /= 2;
  wide.spare_bytes = kScaleBytes;
  const ValueId straight = builder.add_value(wide);
  wide.name += ", transposed";
  wide.spare_bytes += rows.runs * (kRunGrain - 1) * width;
  return {straight, builder.add_value(wide)};
}

// `maker` gives the node of an index, to change it.
template <class Builder, class Maker>
Fp8Values cast(Builder& builder, const Graph& graph, int block, const Maker& maker, ValueId x, const Fp8Rows& rows,
               Fp8Format format) {
  if (const std::optional<Fp8Values> codes = earlier_cast(builder.nodes(), block, x, rows)) return *codes;
  const Fp8Values codes = add_values(builder, graph.value(x), rows);
  const Fp8Casting casting{x, graph.value(x).cols / rows.slots_a_token, rows, format, codes};
  const std::optional<size_t> index = maker_in_block(builder.nodes(), block, x);
  if (!index || !join_cast(maker(*index), casting)) builder.add_node(cast_node(casting));
  return codes;
}

}  // namespace

int64_t fp8_bytes(int64_t rows, int64_t cols) { return kScaleBytes + round_up(rows * cols, kAlignment); }

Fp8Matrix fp8_in(std::byte* room, Fp8Format format, int64_t rows, int64_t cols) {
  if (room == nullptr) return {};
  return {reinterpret_cast<uint8_t*>(room + kScaleBytes), reinterpret_cast<float*>(room), format, rows, cols};
}

Fp8Matrix Fp8Rows::straight(const Launch& launch, size_t argument, Fp8Format format) const {
  const Matrix pairs = counts == kNoValue ? launch[argument] : slot_room(launch, argument, slots_a_token);
  return fp8_in(pairs.data, format, pairs.rows, 2 * pairs.cols);
}

Fp8Matrix Fp8Rows::transposed(const Launch& launch, size_t argument, Fp8Format format) const {
  const Fp8Matrix shape = straight(launch, argument, format);
  return fp8_in(launch[argument].data, format, shape.cols, transposed_width(shape.rows, runs));
}

Fp8Values cast_to_fp8(Graph& graph, ValueId x, const Fp8Rows& rows) {
  const auto maker = [&](size_t index) -> Node& { return graph.nodes()[index]; };
  return cast(graph, graph, static_cast<int>(graph.blocks().size()) - 1, maker, x, rows, Fp8Format::kE4m3);
}

Fp8Values cast_to_fp8(Backward& backward, ValueId gradient, const Fp8Rows& rows) {
  const auto maker = [&](size_t index) -> Node& { return backward.nodes()[index]; };
  return cast(backward, backward.graph(), backward.block(), maker, gradient, rows, Fp8Format::kE5m2);
}

}  // namespace spillway::ops

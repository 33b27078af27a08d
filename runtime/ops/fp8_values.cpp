#include "runtime/ops/fp8_values.h"

#include <optional>
#include <span>
#include <utility>

#include "runtime/ops/expert_path.h"
#include "runtime/ops/experts.h"
#include "runtime/ops/glu_form.h"

namespace spillway::ops {
namespace {

constexpr int64_t kScaleBytes = kAlignment;  // The scale comes first, and the codes stay aligned.

// An op whose results include the codes of a value.
class CastingOp : public Op {
 public:
  CastingOp(ValueId source, const Fp8Rows& rows, Fp8Format format, const Fp8Values& results)
      : source_(source), rows_(rows), format_(format), results_(results) {}
  bool skips_results() const override { return true; }

  Cost cost(const TaskShape& task) const override {
    return {.bytes = static_cast<double>(task.operand_bytes), .more_launches = 1};
  }

  std::optional<Fp8Values> codes_of(ValueId value, const Fp8Rows& rows) const {
    return value == source_ && rows == rows_ ? std::optional(results_) : std::nullopt;
  }

 protected:
  Fp8Format format() const { return format_; }
  Matrix wide(const Launch& launch, size_t operand) const { return by_slot(launch[operand], rows_.slots_a_token); }

  // The transpose follows the codes.
  Fp8Cast target(const Launch& launch, size_t counts, size_t codes) const {
    return {rows_.straight(launch, codes, format_),
            rows_.transposed(launch, codes + 1, format_),
            launch.data<int32_t>(counts),
            rows_.runs,
            {this}};
  }

 private:
  ValueId source_;
  Fp8Rows rows_;
  Fp8Format format_;
  Fp8Values results_;
};

// x, counts -> codes, their transpose
class Cast final : public CastingOp {
 public:
  using CastingOp::CastingOp;
  std::string_view name() const override { return "fp8 cast"; }

  void run(const Launch& launch) const override {
    launch.kernels.of<Fp8CastKernels>().cast(wide(launch, 0), target(launch, 1, 2));
  }
};

// A GLU's node, or its derivative's, with the runs' counts as a last input and the codes after its first result.
//   gate_up, counts in use, counts -> out, codes, transpose
//   gate_up, out_gradient, counts in use, counts -> gate_up's gradient, codes, transpose, out
class GluCast final : public CastingOp {
 public:
  GluCast(const Cast& cast, std::shared_ptr<const Op> glu)
      : CastingOp(cast), glu_(std::move(glu)), gating_(*gating_of(*glu_)) {}
  std::string_view name() const override { return is_derivative() ? "gating gradient in fp8" : "gating in fp8"; }
  void backward(Backward& backward, const Node& node) const override { glu_->backward(backward, node); }

  void run(const Launch& launch) const override {
    auto& kernels = launch.kernels.of<Fp8CastKernels>();
    if (!is_derivative()) return kernels.cast_glu(gating_, wide(launch, 0), wide(launch, 3), target(launch, 2, 4));
    kernels.cast_glu_backward(gating_, wide(launch, 0), wide(launch, 1), wide(launch, 4), wide(launch, 7),
                              target(launch, 3, 5));
  }

 private:
  bool is_derivative() const { return format() == Fp8Format::kE5m2; }

  std::shared_ptr<const Op> glu_;
  Gating gating_;
};

std::optional<Fp8Values> earlier_cast(std::span<const Node> nodes, int block, ValueId x, const Fp8Rows& rows) {
  for (auto node = nodes.rbegin(); node != nodes.rend() && node->block == block; ++node) {
    const auto* op = dynamic_cast<const CastingOp*>(node->op.get());
    if (const std::optional<Fp8Values> codes = op != nullptr ? op->codes_of(x, rows) : std::nullopt) return codes;
  }
  return std::nullopt;
}

// The node of this block that makes x, if it can cast it on the way.
std::optional<size_t> joinable_maker(std::span<const Node> nodes, int block, ValueId x) {
  for (size_t i = nodes.size(); i-- > 0;) {
    if (nodes[i].block != block) break;
    if (nodes[i].outputs.empty() || nodes[i].outputs[0] != x) continue;
    const std::optional<Gating> gating = gating_of(*nodes[i].op);
    if (gating && joins_casts(*gating)) return i;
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
  const auto op = std::make_shared<Cast>(x, rows, format, codes);
  if (const std::optional<size_t> index = joinable_maker(builder.nodes(), block, x)) {
    Node& node = maker(*index);
    node.op = std::make_shared<GluCast>(*op, node.op);
    node.inputs.push_back(rows.counts);
    node.outputs.insert(node.outputs.begin() + 1, {codes.straight, codes.transposed});
  } else {
    builder.add_node({op, {x, rows.counts}, {codes.straight, codes.transposed}, Recompute::kCheap});
  }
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
  const auto maker = [&](size_t index) -> Node& { return graph.node(index); };
  return cast(graph, graph, static_cast<int>(graph.blocks().size()) - 1, maker, x, rows, Fp8Format::kE4m3);
}

Fp8Values cast_to_fp8(Backward& backward, ValueId gradient, const Fp8Rows& rows) {
  const auto maker = [&](size_t index) -> Node& { return backward.nodes()[index]; };
  return cast(backward, backward.graph(), backward.block(), maker, gradient, rows, Fp8Format::kE5m2);
}

}  // namespace spillway::ops

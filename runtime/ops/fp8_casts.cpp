#include "runtime/ops/fp8_casts.h"

#include <utility>

#include "runtime/kernels/sums.h"
#include "runtime/ops/experts.h"
#include "runtime/ops/glu_form.h"
#include "runtime/ops/norm.h"
#include "runtime/ops/slot_form.h"

namespace spillway::ops {
namespace {

// One that stands in for a maker keeps that one's derivative. Its inputs end with the counts of the runs where there
// are any, and the codes and their transpose follow its first result.
class CastingOp : public Op {
 public:
  explicit CastingOp(const Fp8Casting& casting, std::shared_ptr<const Op> maker = nullptr)
      : casting_(casting), maker_(std::move(maker)) {}
  bool skips_results() const override { return true; }

  Cost cost(const TaskShape& task) const override {
    return {.bytes = static_cast<double>(task.operand_bytes), .more_launches = 1};
  }

  void backward(Backward& backward, const Node& node) const override {
    maker_ ? maker_->backward(backward, node) : Op::backward(backward, node);
  }

  const Fp8Casting& casting() const { return casting_; }
  const std::shared_ptr<const Op>& maker() const { return maker_; }

 protected:
  bool is_derivative() const { return casting_.format == Fp8Format::kE5m2; }
  int slots_a_token() const { return casting_.rows.slots_a_token; }
  Matrix wide(const Launch& launch, size_t operand) const { return by_slot(launch[operand], slots_a_token()); }

  Fp8Cast target(const Launch& launch, size_t codes, const int32_t* counts = nullptr) const {
    const Fp8Rows& rows = casting_.rows;
    return {rows.straight(launch, codes, casting_.format),
            rows.transposed(launch, codes + 1, casting_.format),
            counts,
            rows.runs,
            {this}};
  }

 private:
  Fp8Casting casting_;
  std::shared_ptr<const Op> maker_;
};

// x, counts -> codes, their transpose
class Cast final : public CastingOp {
 public:
  using CastingOp::CastingOp;
  std::string_view name() const override { return "fp8 cast"; }

  void run(const Launch& launch) const override {
    launch.kernels.of<Fp8CastKernels>().cast(wide(launch, 0), target(launch, 2, launch.data<int32_t>(1)));
  }
};

// In either pass. A gradient's last result is the gating's own: wide, or else as the transpose of its codes.
class GatingCast : public CastingOp {
 public:
  // `forward` is the op whose codes a gradient makes again, if it does.
  GatingCast(const Fp8Casting& casting, std::shared_ptr<const Op> maker, const Op* forward = nullptr)
      : CastingOp(casting, std::move(maker)), forward_(forward) {}
  std::string_view name() const override { return is_derivative() ? "gating gradient in fp8" : "gating in fp8"; }

  Cost cost(const TaskShape& task) const override {
    Cost cost = CastingOp::cost(task);
    if (forward_ != nullptr) ++cost.more_launches;
    return cost;
  }

 protected:
  Matrix remade_wide(const Launch& launch) const { return forward_ == nullptr ? wide(launch, last(launch)) : Matrix{}; }

  // It shares the site of the forward pass, whose last scale is mostly this very one.
  Fp8Cast remade_codes(const Launch& launch, const Fp8Cast& own) const {
    if (forward_ == nullptr) return {};
    return {{}, casting().rows.transposed(launch, last(launch), Fp8Format::kE4m3), own.counts, own.runs, {forward_}};
  }

 private:
  static size_t last(const Launch& launch) { return launch.arguments.size() - 1; }

  const Op* forward_;
};

// gate_up, counts in use, counts -> out, codes, transpose
// gate_up, out_gradient, counts in use, counts -> gate_up's gradient, codes, transpose, out
class GluCast final : public GatingCast {
 public:
  using GatingCast::GatingCast;

  void run(const Launch& launch) const override {
    auto& kernels = launch.kernels.of<Fp8CastKernels>();
    if (!is_derivative())
      return kernels.cast_glu(gating_, wide(launch, 0), wide(launch, 3), target(launch, 4, launch.data<int32_t>(2)));
    const Fp8Cast to = target(launch, 5, launch.data<int32_t>(3));
    kernels.cast_glu_backward(gating_, wide(launch, 0), wide(launch, 1), wide(launch, 4), remade_wide(launch), to,
                              remade_codes(launch, to));
  }

 private:
  Gating gating_ = *gating_of(*maker());
};

// x, places, sources, counts -> slots, codes, transpose
class DispatchCast final : public CastingOp {
 public:
  using CastingOp::CastingOp;
  std::string_view name() const override { return "dispatch in fp8"; }

  // A token's row is read once for each of its slots.
  Cost cost(const TaskShape& task) const override {
    Cost cost = CastingOp::cost(task);
    cost.bytes += static_cast<double>(2 * task.extent.tokens * (slots_a_token() - 1) * casting().width);
    return cost;
  }

  void run(const Launch& launch) const override {
    launch.kernels.of<Fp8CastKernels>().cast_dispatched(
        launch[0], {launch.data<int32_t>(1), slots_a_token(), nullptr, launch.data<int32_t>(2)}, wide(launch, 4),
        target(launch, 5, launch.data<int32_t>(3)));
  }
};

// gate_up, places, weights, sources, counts -> out, codes, transpose
// gate_up, out_gradient, places, weights, sources, counts -> gate_up's gradient, codes, transpose, the weights', out
class WeightedGluCast final : public GatingCast {
 public:
  using GatingCast::GatingCast;

  int64_t workspace_bytes(const TaskShape& task) const override {
    return is_derivative() ? Workspace::bytes_for(DType::kFp32, parts(), task.extent.tokens * slots_a_token()) : 0;
  }

  void run(const Launch& launch) const override {
    auto& kernels = launch.kernels.of<Fp8CastKernels>();
    const size_t places = is_derivative() ? 2 : 1;
    const Slots slots{launch.data<int32_t>(places), slots_a_token(), launch.data<float>(places + 1),
                      launch.data<int32_t>(places + 2)};
    const Fp8Cast to = target(launch, places + 5, launch.data<int32_t>(places + 3));
    const Matrix gate_up = wide(launch, 0);
    if (!is_derivative()) return kernels.cast_weighted_glu(gating_, gate_up, slots, wide(launch, 5), to);
    const Matrix partials = Workspace(launch.workspace).take(DType::kFp32, parts(), gate_up.rows);
    kernels.cast_weighted_glu_backward(gating_, gate_up, slots, wide(launch, 1), wide(launch, 6), remade_wide(launch),
                                       partials, to, remade_codes(launch, to));
    if (launch[9])
      launch.kernels.of<SumKernels>().sum_partials(partials, {{launch[9].data, DType::kFp32, 1, gate_up.rows}});
  }

 private:
  int64_t parts() const { return casting().width / (2 * kRunGrain); }

  Gating gating_ = *slot_form_of(*maker())->gating;
};

// The norm's own inputs -> out, codes, transpose
class NormCast final : public CastingOp {
 public:
  using CastingOp::CastingOp;
  std::string_view name() const override { return "norm in fp8"; }

  int64_t workspace_bytes(const TaskShape& task) const override {
    return Workspace::bytes_for(DType::kFp32, task.extent.tokens, 1);
  }

  void run(const Launch& launch) const override {
    const size_t out = launch.arguments.size() - 3;
    Norm norm = norm_;
    norm.x = launch[0];
    norm.weight = launch[out - 1];
    launch.kernels.of<Fp8CastKernels>().cast_norm(norm, launch[out], target(launch, out + 1),
                                                  reinterpret_cast<float*>(launch.workspace.data()));
  }

 private:
  Norm norm_ = *whole_row_norm_of(*maker());
};

template <class Joined>
bool stand_in(Node& maker, const Fp8Casting& casting, std::initializer_list<ValueId> more_inputs) {
  maker.op = std::make_shared<Joined>(casting, maker.op);
  maker.inputs.insert(maker.inputs.end(), more_inputs);
  maker.outputs.insert(maker.outputs.begin() + 1, {casting.codes.straight, casting.codes.transposed});
  return true;
}

}  // namespace

Node cast_node(const Fp8Casting& casting) {
  return {std::make_shared<Cast>(casting),
          {casting.source, casting.rows.counts},
          {casting.codes.straight, casting.codes.transposed},
          Recompute::kCheap};
}

bool join_cast(Node& maker, const Fp8Casting& casting) {
  const ValueId counts = casting.rows.counts;
  if (const std::optional<Gating> gating = gating_of(*maker.op))
    return joins_casts(*gating) && stand_in<GluCast>(maker, casting, {counts});
  if (const std::optional<SlotForm> form = slot_form_of(*maker.op)) {
    if (!form->gating) return stand_in<DispatchCast>(maker, casting, {form->sources, counts});
    const bool in_whole_parts = casting.format == Fp8Format::kE4m3 || casting.width % (2 * kRunGrain) == 0;
    return joins_casts(*form->gating) && in_whole_parts &&
           stand_in<WeightedGluCast>(maker, casting, {form->sources, counts});
  }
  return whole_row_norm_of(*maker.op) && casting.width <= Fp8CastKernels::kWidestNorm && casting.rows == Fp8Rows{} &&
         stand_in<NormCast>(maker, casting, {});
}

void remake_codes(Node& gradient, const Op& forward, ValueId transposed) {
  const auto& op = dynamic_cast<const GatingCast&>(*gradient.op);
  if (gating_of(*op.maker())) {
    gradient.op = std::make_shared<GluCast>(op.casting(), op.maker(), &forward);
  } else {
    gradient.op = std::make_shared<WeightedGluCast>(op.casting(), op.maker(), &forward);
  }
  gradient.outputs.back() = transposed;
  // After a wrong guess of the scale it needs its inputs again.
  gradient.in_place = false;
  gradient.remakes = kNoValue;
}

std::optional<Fp8Casting> casting_of(const Op& op) {
  const auto* casts = dynamic_cast<const CastingOp*>(&op);
  return casts != nullptr ? std::optional(casts->casting()) : std::nullopt;
}

}  // namespace spillway::ops

#include "runtime/kernels/fp8_cast.h"

#include <algorithm>
#include <cstring>
#include <numeric>
#include <span>
#include <vector>

#include "runtime/cpu/rows.h"
#include "runtime/kernels/decode.h"
#include "runtime/kernels/glu.h"

namespace spillway {
namespace {

// As the bits of an fp32, whose order puts NaN above everything.
uint32_t largest_magnitude(Matrix x) {
  std::vector<uint32_t> of_rows(x.rows + 1);
  for_each_row(x, [&]<class T>(T, int64_t row) {
    uint32_t largest = 0;
    for (int64_t i = 0; i < x.cols; ++i) largest = std::max(largest, bits_of(widen(x.row<T>(row)[i])) & 0x7fffffffU);
    of_rows[row] = largest;
  });
  return std::ranges::max(of_rows);
}

int64_t rows_in_use(Matrix x, const Fp8Cast& to) {
  return to.counts != nullptr ? std::reduce(to.counts, to.counts + to.runs) : x.rows;
}

class CpuFp8CastKernels final : public Fp8CastKernels {
 public:
  void cast(Matrix x, const Fp8Cast& to) override {
    const Fp8Format format = to.format();
    const auto all = static_cast<int32_t>(x.rows);
    const std::span<const int32_t> counts(to.counts != nullptr ? to.counts : &all, to.runs);
    const uint32_t largest = largest_magnitude(x.row_range(0, rows_in_use(x, to)));
    for (const Fp8Matrix& codes : {to.straight, to.transposed}) {
      if (codes) *codes.scale = fp8_scale(format, largest);
    }
    const float inverse = power_of_two(-fp8_exponent(format, largest));
    int64_t first_row = 0;
    int64_t first_column = 0;
    for (const int64_t count : counts) {
      for_each_row(x.type, round_up(count, kRunGrain), x.cols, [&]<class T>(T, int64_t row) {
        const bool real = row < count;
        for (int64_t i = 0; i < x.cols; ++i) {
          const uint8_t code = real ? fp8_code(format, widen(x.row<T>(first_row + row)[i]) * inverse) : 0;
          if (to.straight && real) to.straight.codes[(first_row + row) * to.straight.stride + i] = code;
          if (to.transposed) to.transposed.codes[i * to.transposed.stride + first_column + row] = code;
        }
      });
      first_row += count;
      first_column += round_up(count, kRunGrain);
    }
  }

  void cast_decoded(Matrix x, int64_t first, const Fp8Cast& to) override {
    const Matrix decoded = room_for({}, x);
    decoder_->decode(Codes::kFp8, x.data, first, decoded);
    cast(decoded, to);
  }

  void cast_glu(const Gating& gating, Matrix gate_up, Matrix out, const Fp8Cast& to) override {
    gate_up.rows = rows_in_use(gate_up, to);
    out = room_for(out, gate_up.columns(0, gate_up.cols / 2));
    glu_->glu(gating, gate_up, out);
    cast(out, to);
  }

  void cast_glu_backward(const Gating& gating, Matrix gate_up, Matrix out_gradient, Matrix gate_up_gradient, Matrix out,
                         const Fp8Cast& to, const Fp8Cast& remade) override {
    if (remade.transposed) cast_glu(gating, gate_up, {}, remade);
    gate_up.rows = out_gradient.rows = out.rows = rows_in_use(gate_up, to);
    gate_up_gradient = room_for(gate_up_gradient, gate_up);
    glu_->glu_backward(gating, gate_up, out_gradient, gate_up_gradient, out);
    cast(gate_up_gradient, to);
  }

  void cast_dispatched(Matrix x, const Slots& slots, Matrix sorted, const Fp8Cast& to) override {
    sorted = room_for(sorted, {nullptr, x.type, x.rows * slots.top_k, x.cols});
    slots_->dispatch(x, slots, sorted);
    cast(sorted, to);
  }

  void cast_weighted_glu(const Gating& gating, Matrix gate_up, const Slots& slots, Matrix out,
                         const Fp8Cast& to) override {
    out = room_for(out, gate_up.columns(0, gate_up.cols / 2));
    slots_->weighted_glu(gating, gate_up, slots, out);
    cast(out, to);
  }

  void cast_weighted_glu_backward(const Gating& gating, Matrix gate_up, const Slots& slots, Matrix out_gradient,
                                  Matrix gate_up_gradient, Matrix out, Matrix parts, const Fp8Cast& to,
                                  const Fp8Cast& remade) override {
    if (remade.transposed) cast_weighted_glu(gating, gate_up, slots, {}, remade);
    gate_up_gradient = room_for(gate_up_gradient, gate_up);
    std::memmove(gate_up_gradient.data, gate_up.data, gate_up.bytes());
    if (out) std::memmove(out.data, out_gradient.data, out.bytes());
    std::memset(parts.data, 0, parts.bytes());
    slots_->weighted_glu_backward(gating, gate_up_gradient, slots, out ? out : out_gradient, parts.row<float>(0),
                                  static_cast<bool>(out));
    cast(gate_up_gradient, to);
  }

  void cast_norm(const Norm& norm, Matrix out, const Fp8Cast& to, float* /*inverses*/) override {
    out = room_for(out, norm.x);
    norms_->rms_norm(norm, out, {});
    cast(out, to);
  }

 private:
  // The emulation keeps a result that is left out for as long as it takes to cast it.
  Matrix room_for(Matrix result, Matrix like) {
    if (result) return result.row_range(0, like.rows);
    scratch_.resize(like.rows * like.cols * size_of(like.type));
    return {scratch_.data(), like.type, like.rows, like.cols};
  }

  std::unique_ptr<DecodeKernels> decoder_ = DecodeKernels::on_cpu();
  std::unique_ptr<GluKernels> glu_ = GluKernels::on_cpu();
  std::unique_ptr<NormKernels> norms_ = NormKernels::on_cpu();
  std::unique_ptr<SlotKernels> slots_ = SlotKernels::on_cpu();
  std::vector<std::byte> scratch_;
};

}  // namespace

std::unique_ptr<Fp8CastKernels> Fp8CastKernels::on_cpu() { return std::make_unique<CpuFp8CastKernels>(); }

}  // namespace spillway

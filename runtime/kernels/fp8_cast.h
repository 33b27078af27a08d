#pragma once

#include <compare>

#include "runtime/kernels/family.h"
#include "runtime/kernels/fp8_matrix.h"
#include "runtime/kernels/gating.h"
#include "runtime/kernels/norm.h"
#include "runtime/kernels/slots.h"

namespace spillway {

// In a transpose, each run of rows is filled with zeros to a multiple of this many.
constexpr int64_t kRunGrain = 128;

// The most columns that the transpose of so many rows, in so many runs, can need.
constexpr int64_t transposed_width(int64_t rows, int64_t runs = 1) {
  return (rows + runs * (kRunGrain - 1)) / kRunGrain * kRunGrain;
}

// Where the codes of a matrix go. Their scale follows from the matrix's largest magnitude alone.
struct Fp8Cast {
  Fp8Matrix straight;  // Either may be left out.
  Fp8Matrix transposed;
  // In device memory: the rows of each run, as of each expert. Rows after the last count for nothing. Null is one run.
  const int32_t* counts = nullptr;
  int runs = 1;

  // Names casts that tend to have the same scale. A GPU tries the last one's while it looks for the largest magnitude,
  // and casts again only if that was wrong. So this changes the time, and never a bit.
  struct Site {
    const void* op = nullptr;
    int64_t part = 0;
    auto operator<=>(const Site&) const = default;
  } site;

  Fp8Format format() const { return straight ? straight.format : transposed.format; }
};

// Its halves stand side by side, and nothing is clamped.
inline bool joins_casts(const Gating& gating) { return !gating.interleaved && gating.limit == Gating{}.limit; }

// On a GPU the wide matrices are bf16, with rows aligned to 16 bytes.
class Fp8CastKernels : public KernelFamily {
 public:
  static std::unique_ptr<Fp8CastKernels> on_cpu();
  static std::unique_ptr<Fp8CastKernels> on_cuda(const KernelContext& context);

  virtual void cast(Matrix x, const Fp8Cast& to) = 0;
  // The same, to e4m3, for a matrix that DecodeKernels would make from Codes::kFp8. `x.data` is their first block.
  virtual void cast_decoded(Matrix x, int64_t first, const Fp8Cast& to) = 0;

  // GluKernels' two, for a gating that joins_casts(), with a cast of what they would write: to e4m3, and backward to
  // e5m2. Their wide results are optional, but `out` may lie over its input only if the gradient is written too.
  // If `remade` has a transpose, that takes the cast of `out`. Its runs are those of `to`, and no result may then lie
  // over an input.
  virtual void cast_glu(const Gating& gating, Matrix gate_up, Matrix out, const Fp8Cast& to) = 0;
  virtual void cast_glu_backward(const Gating& gating, Matrix gate_up, Matrix out_gradient, Matrix gate_up_gradient,
                                 Matrix out, const Fp8Cast& to, const Fp8Cast& remade) = 0;

  // SlotKernels' three in the same way, for slots that have their sources. Backward, the width is a multiple of
  // kRunGrain, and `parts` has a row for each of those. Its columns sum to the gradients of the slots' weights.
  virtual void cast_dispatched(Matrix x, const Slots& slots, Matrix sorted, const Fp8Cast& to) = 0;
  virtual void cast_weighted_glu(const Gating& gating, Matrix gate_up, const Slots& slots, Matrix out,
                                 const Fp8Cast& to) = 0;
  virtual void cast_weighted_glu_backward(const Gating& gating, Matrix gate_up, const Slots& slots, Matrix out_gradient,
                                          Matrix gate_up_gradient, Matrix out, Matrix parts, const Fp8Cast& to,
                                          const Fp8Cast& remade) = 0;

  // A norm of whole rows that has a weight, with a cast to e4m3. Every result is optional. `inverses` is room for a
  // number a row.
  static constexpr int64_t kWidestNorm = 8192;
  virtual void cast_norm(const Norm& norm, Matrix out, const Fp8Cast& to, float* inverses) = 0;
};

}  // namespace spillway

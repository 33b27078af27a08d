#pragma once

// Activations and gradients as fp8 products read them. A cast is a node with two results, the codes and their
// transpose, and a pass makes only those that it reads. They are what it keeps for the backward pass.

#include "runtime/graph/autodiff.h"
#include "runtime/kernels/fp8_cast.h"

namespace spillway::ops {

// What the rows of a value are: tokens, or slots in a run for each expert.
struct Fp8Rows {
  ValueId counts = kNoValue;
  int runs = 1;
  int slots_a_token = 1;

  bool operator==(const Fp8Rows&) const = default;

  // The codes in an argument, which is declared as pairs of them. Null for one that is left out.
  Fp8Matrix straight(const Launch& launch, size_t argument, Fp8Format format) const;
  Fp8Matrix transposed(const Launch& launch, size_t argument, Fp8Format format) const;
};

struct Fp8Values {
  ValueId straight = kNoValue;
  ValueId transposed = kNoValue;
};

// Of an activation, in e4m3, and of a gradient, in e5m2. A block casts a value once, however many products take it.
Fp8Values cast_to_fp8(Graph& graph, ValueId x, const Fp8Rows& rows = {});
Fp8Values cast_to_fp8(Backward& backward, ValueId gradient, const Fp8Rows& rows = {});

// Room for codes and their scale, and the view of it.
int64_t fp8_bytes(int64_t rows, int64_t cols);
Fp8Matrix fp8_in(std::byte* room, Fp8Format format, int64_t rows, int64_t cols);

}  // namespace spillway::ops

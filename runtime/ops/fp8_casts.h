#pragma once

// The ops that cast a value to fp8: on their own, or while they make it.

#include <optional>

#include "runtime/ops/fp8_values.h"

namespace spillway::ops {

struct Fp8Casting {
  ValueId source = kNoValue;
  int64_t width = 0;  // Of one of its rows.
  Fp8Rows rows;
  Fp8Format format = Fp8Format::kE4m3;
  Fp8Values codes;
};

Node cast_node(const Fp8Casting& casting);

// Has the node that makes the source cast it on the way, if it can.
bool join_cast(Node& maker, const Fp8Casting& casting);

// Has a gating's gradient that casts also write the transpose that `forward` would make of the gating's result.
void remake_codes(Node& gradient, const Op& forward, ValueId transposed);

// Of an op from any of those.
std::optional<Fp8Casting> casting_of(const Op& op);

}  // namespace spillway::ops

#pragma once

#include <compare>
#include <cstdint>

#include "runtime/base/dtype.h"

namespace spillway {

// How a parameter's weights are stored, at home and on every link: as blocks of values, each followed by its scale.
// A plain type is the case of one value a block and no scale.
struct Encoding {
  DType type = DType::kFp32;  // Of the values as a product reads them.
  int value_bits = 32;
  int block = 1;
  int scale_bytes = 0;

  static constexpr Encoding plain(DType type) { return {type, 8 * static_cast<int>(size_of(type))}; }

  // Of whole blocks. It is also the offset of the block that starts at that element.
  constexpr int64_t bytes(int64_t elements) const {
    return ceil_div<int64_t>(elements, block) * (block * value_bits / 8 + scale_bytes);
  }

  auto operator<=>(const Encoding&) const = default;
};

}  // namespace spillway

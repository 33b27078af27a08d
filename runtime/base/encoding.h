#pragma once

#include <compare>
#include <cstdint>
#include <string_view>

#include "runtime/base/dtype.h"

namespace spillway {

enum class Codes : uint8_t {
  kPlain,
  kNf4,    // Four bits that choose a quantile of the normal distribution, and an fp32 scale for 64 of them.
  kFp8,    // e4m3, and an fp32 scale for 64.
  kMxfp4,  // e2m1, and a power of two for 32.
};

// "plain", "nf4", "fp8" or "mxfp4".
std::string_view name_of(Codes codes);

// How a parameter's weights are stored, at home and on every link. Its elements, in row-major order and with no regard
// for the ends of rows, are cut into blocks: the codes, then 16 bytes of scales, one for each group. Blocks are
// multiples of 16 bytes long, so a GPU reads them in whole vectors. codes.h decodes them.
struct Encoding {
  static constexpr int kScaleBytes = 16;

  DType type = DType::kFp32;  // Of the values as a product reads them.
  Codes codes = Codes::kPlain;

  static constexpr Encoding plain(DType type) { return {type}; }
  SPILLWAY_INLINE constexpr bool is_plain() const { return codes == Codes::kPlain; }

  // In elements. Chunks are cut between blocks. Tensors are cut, and begin in their parameter, between groups.
  SPILLWAY_INLINE constexpr int block() const { return is_plain() ? 1 : (codes == Codes::kMxfp4 ? 512 : 256); }
  SPILLWAY_INLINE constexpr int group() const { return is_plain() ? 1 : (codes == Codes::kMxfp4 ? 32 : 64); }

  // Of one block that is not plain.
  SPILLWAY_INLINE constexpr int code_bytes() const { return codes == Codes::kFp8 ? block() : block() / 2; }
  SPILLWAY_INLINE constexpr int block_bytes() const { return code_bytes() + kScaleBytes; }

  // Of whole blocks. It is also the offset of the block that starts at that element.
  constexpr int64_t bytes(int64_t elements) const {
    return is_plain() ? elements * size_of(type) : ceil_div<int64_t>(elements, block()) * block_bytes();
  }

  auto operator<=>(const Encoding&) const = default;
};

}  // namespace spillway

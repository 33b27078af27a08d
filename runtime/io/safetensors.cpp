#include "runtime/io/safetensors.h"

#include <fmt/format.h>

#include <algorithm>
#include <bit>
#include <utility>

namespace spillway {

static_assert(std::endian::native == std::endian::little, "safetensors files are read and written without swapping");

std::string stored_name_of(DType type) {
  if (type == DType::kBf16) return "BF16";
  return type == DType::kFp16 ? "F16" : "F32";
}

std::optional<DType> dtype_of_stored(std::string_view type) {
  if (type == "BF16") return DType::kBf16;
  if (type == "F16") return DType::kFp16;
  if (type == "F32") return DType::kFp32;
  return std::nullopt;
}

int stored_bits(std::string_view type) {
  constexpr std::pair<std::string_view, int> kBits[] = {
      {"BF16", 16}, {"F32", 32}, {"F16", 16}, {"F64", 64}, {"C64", 64}, {"BOOL", 8}, {"I8", 8},
      {"U8", 8},    {"I16", 16}, {"U16", 16}, {"I32", 32}, {"U32", 32}, {"I64", 64}, {"U64", 64},
  };
  for (const auto& [name, bits] : kBits) {
    if (name == type) return bits;
  }
  // The small floats come in many layouts, such as F8_E4M3, and only their width matters here.
  if (type.starts_with("F8_")) return 8;
  if (type.starts_with("F6_")) return 6;
  return type == "F4" ? 4 : 0;
}

std::optional<int64_t> stored_bytes(std::string_view type, const Shape& shape) {
  int64_t bits = stored_bits(type);
  for (const int64_t extent : shape) {
    // An extent of 0 must not hide an overflow among the others, which element_count would meet.
    if (extent < 0 || __builtin_mul_overflow(bits, std::max<int64_t>(extent, 1), &bits)) return std::nullopt;
  }
  if (bits == 0) return std::nullopt;
  if (element_count(shape) == 0) return 0;
  return bits % 8 == 0 ? std::optional(bits / 8) : std::nullopt;
}

std::string format_shape(const Shape& shape) { return fmt::format("[{}]", fmt::join(shape, ", ")); }

}  // namespace spillway

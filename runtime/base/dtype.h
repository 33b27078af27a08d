#pragma once

#include <cstdint>
#include <string_view>

#include "runtime/base/numeric.h"

namespace spillway {

enum class DType : uint8_t { kFp32, kBf16, kFp16 };

constexpr int64_t size_of(DType type) { return type == DType::kFp32 ? 4 : 2; }

// "fp32", "bf16" or "fp16".
std::string_view name_of(DType type);

// Calls `body` with a value of the element type.
template <class Body>
decltype(auto) with_type(DType type, Body&& body) {
  if (type == DType::kBf16) return body(Bf16{});
  if (type == DType::kFp16) return body(Fp16{});
  return body(float{});
}

// Converts `count` elements in host memory on the calling thread, rounding to nearest.
void convert(const void* from, DType from_type, void* to, DType to_type, int64_t count);

}  // namespace spillway

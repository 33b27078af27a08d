#include "runtime/base/dtype.h"

#include <cstring>

namespace spillway {

std::string_view name_of(DType type) {
  if (type == DType::kBf16) return "bf16";
  return type == DType::kFp16 ? "fp16" : "fp32";
}

void convert(const void* from, DType from_type, void* to, DType to_type, int64_t count) {
  if (from_type == to_type) {
    std::memcpy(to, from, count * size_of(to_type));
    return;
  }
  with_type(from_type, [&]<class From>(From) {
    with_type(to_type, [&]<class To>(To) {
      const auto* __restrict in = static_cast<const From*>(from);
      auto* __restrict out = static_cast<To*>(to);
      for (int64_t i = 0; i < count; ++i) out[i] = narrow<To>(widen(in[i]));
    });
  });
}

}  // namespace spillway

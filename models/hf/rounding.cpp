#include "models/hf/rounding.h"

#include <algorithm>
#include <cmath>

#include "runtime/base/error.h"
#include "runtime/base/hash.h"
#include "runtime/base/random.h"
#include "runtime/host/parallel.h"

namespace spillway {
namespace {

constexpr int64_t kElementsAKey = 1 << 16;

template <class T>
void round_run(std::span<float> values, RandomKey key, uint32_t first) {
  for (uint32_t i = 0; i < values.size(); ++i) {
    const float rounded = widen(narrow_randomly<T>(values[i], key.bits(first + i)));
    // Above the largest number there is no finite neighbour to round up to.
    values[i] = std::abs(rounded) < INFINITY ? rounded : values[i];
  }
}

}  // namespace

void require_finite_in(DType type, const std::string& tensor, std::span<const float> values) {
  uint32_t bits = 0;
  for (const float value : values) bits = std::max(bits, bits_of(value) & 0x7fffffffU);
  const float largest = float_from(bits);
  if (!std::isfinite(largest))
    fail("tensor {} holds {}, so training diverged; export an earlier checkpoint", tensor, largest);
  if (with_type(type, [&]<class T>(T) { return std::isfinite(widen(narrow<T>(largest))); })) return;
  fail("tensor {} holds {}, which is too large for {}; use --export-dtype {}", tensor,
       *std::ranges::find(values, largest, [](float value) { return std::abs(value); }), name_of(type),
       type == DType::kFp16 ? "bf16 or fp32" : "fp32");
}

void round_randomly(std::span<float> values, DType type, uint64_t seed, const std::string& tensor, int64_t first) {
  if (type == DType::kFp32 || values.empty()) return;
  const RandomKey key = RandomKey{seed}.with(Hash().add(tensor).value());
  const int64_t end = first + std::ssize(values);
  const int64_t first_run = first / kElementsAKey;
  parallel_blocks(ceil_div(end, kElementsAKey) - first_run, 1, [&](int64_t index, int64_t /*end*/) {
    const int64_t run = first_run + index;
    const int64_t begin = std::max(first, run * kElementsAKey);
    const std::span part = values.subspan(begin - first, std::min(end, (run + 1) * kElementsAKey) - begin);
    with_type(type, [&]<class T>(T) { round_run<T>(part, key.with(run), begin % kElementsAKey); });
  });
}

}  // namespace spillway

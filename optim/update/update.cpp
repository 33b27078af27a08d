#include "optim/update/update.h"

#include <algorithm>
#include <array>

#include "runtime/host/parallel.h"

namespace spillway {
namespace {

constexpr int64_t kElementsATask = 32768;
constexpr int kElementsAStep = 64;
constexpr int kElementsAhead = 512;

// The hardware's prefetcher starts again at every page, and one core has five streams to keep going.
template <class T>
SPILLWAY_INLINE void prefetch_step(const T* at) {
  for (size_t line = 0; line < kElementsAStep * sizeof(T); line += 64) {
    __builtin_prefetch(reinterpret_cast<const char*>(at) + kElementsAhead * sizeof(T) + line, 0, 2);
  }
}

template <class Codec, class G>
struct Elements {
  SPILLWAY_INLINE Elements(const UpdateSpan& span, int64_t first)
      : weights(reinterpret_cast<typename Codec::Weight*>(span.weights) + first),
        extra(Codec::kHasExtra ? reinterpret_cast<typename Codec::Extra*>(span.extra) + first : nullptr),
        gradients(reinterpret_cast<const G*>(span.gradients) + first),
        key(span.weight_key),
        index(static_cast<uint32_t>(span.first_index + first)) {}

  // Updates `count` elements. Moments that lie in memory are given, to be fetched ahead too.
  template <class Step>
  SPILLWAY_INLINE void apply(int count, const Step& step, const float* first = nullptr,
                             const float* second = nullptr) const {
    for (int begin = 0; begin < count; begin += kElementsAStep) {
      prefetch_step(weights + begin);
      prefetch_step(gradients + begin);
      if constexpr (Codec::kHasExtra) prefetch_step(extra + begin);
      if (first != nullptr) {
        prefetch_step(first + begin);
        prefetch_step(second + begin);
      }
      const int end = std::min(count, begin + kElementsAStep);
#pragma GCC ivdep
      for (int i = begin; i < end; ++i) {
        const float updated = step(i, Codec::load(weights, extra, i), widen(gradients[i]));
        Codec::store(updated, key.bits(index + i), weights, extra, i);
      }
    }
  }

  typename Codec::Weight* weights;
  typename Codec::Extra* extra;
  const G* gradients;
  RandomKey key;
  uint32_t index;
};

template <class Codec, class G>
SPILLWAY_INLINE void update_half(const UpdateSpan& span, const UpdateCoefficients c, UpdatePart part, int64_t at,
                                 int count) {
  float* first = reinterpret_cast<float*>(span.first_moments.values) + at;
  float* second = reinterpret_cast<float*>(span.second_moments.values) + at;
  if (part == UpdatePart::kWeights) {
    const auto step = [&](int i, float w, float g) {
      float own_first = first[i];
      float own_second = second[i];
      return adamw_step(c, w, g, own_first, own_second);
    };
    return Elements<Codec, G>(span, at).apply(count, step, first, second);
  }
  const G* gradients = reinterpret_cast<const G*>(span.gradients) + at;
  for (int begin = 0; begin < count; begin += kElementsAStep) {
    prefetch_step(gradients + begin);
    prefetch_step(first + begin);
    prefetch_step(second + begin);
    const int end = std::min(count, begin + kElementsAStep);
#pragma GCC ivdep
    for (int i = begin; i < end; ++i) adamw_step(c, 0, widen(gradients[i]), first[i], second[i]);
  }
}

template <class Codec, class G>
SPILLWAY_INLINE void update_range(const UpdateSpan& span, const UpdateCoefficients c, UpdatePart part, int64_t begin,
                                  int64_t end) {
  if (part != UpdatePart::kWhole) return update_half<Codec, G>(span, c, part, begin, static_cast<int>(end - begin));
  const Moments format = span.format.moments;
  if (format == Moments::kNone) {
    Elements<Codec, G>(span, begin).apply(static_cast<int>(end - begin), [&](int, float w, float g) {
      return sgd_step(c, w, g);
    });
    return;
  }
  // fp32 moments are updated where they lie. Compact ones are decoded a block at a time, within the first-level cache.
  const bool compact = format != Moments::kFp32;
  const int64_t stride = compact ? kBlockElements : end - begin;
  alignas(64) std::array<float, kBlockElements> first_block;
  alignas(64) std::array<float, kBlockElements> second_block;
  alignas(64) std::array<uint32_t, kBlockElements> random;
  for (int64_t at = begin; at < end; at += stride) {
    const auto count = static_cast<int>(std::min(stride, end - at));
    float* first = compact ? first_block.data() : reinterpret_cast<float*>(span.first_moments.values) + at;
    float* second = compact ? second_block.data() : reinterpret_cast<float*>(span.second_moments.values) + at;
    if (compact) {
      load_moments<0>(format, span.first_moments, at, count, first);
      load_moments<1>(format, span.second_moments, at, count, second);
    }
    const Elements<Codec, G> elements(span, at);
    elements.apply(
        count, [&](int i, float w, float g) { return adamw_step(c, w, g, first[i], second[i]); },
        compact ? nullptr : first, second);
    if (!compact) continue;
    for (int i = 0; i < count; ++i) random[i] = span.moment_key.bits(elements.index + i);
    store_moments<0>(format, span.first_moments, at, count, first, random.data());
    store_moments<1>(format, span.second_moments, at, count, second, random.data());
  }
}

// The same source for each vector unit. Everything is inlined, so no wide instruction leaks into shared code.
template <class Codec, class G>
[[gnu::flatten]] void update_portably(const UpdateSpan& span, UpdateCoefficients c, UpdatePart part, int64_t begin,
                                      int64_t end) {
  update_range<Codec, G>(span, c, part, begin, end);
}

#ifdef __x86_64__
template <class Codec, class G>
[[gnu::flatten, gnu::target("avx2,fma")]] void update_with_avx2(const UpdateSpan& span, UpdateCoefficients c,
                                                                UpdatePart part, int64_t begin, int64_t end) {
  update_range<Codec, G>(span, c, part, begin, end);
}

template <class Codec, class G>
[[gnu::flatten, gnu::target("avx512f,avx512bw,avx512dq,avx512vl,fma")]] void update_with_avx512(
    const UpdateSpan& span, UpdateCoefficients c, UpdatePart part, int64_t begin, int64_t end) {
  update_range<Codec, G>(span, c, part, begin, end);
}
#endif

template <class Codec, class G>
auto kernel_for([[maybe_unused]] VectorUnit unit) {
#ifdef __x86_64__
  if (unit == VectorUnit::kAvx512) return &update_with_avx512<Codec, G>;
  if (unit == VectorUnit::kAvx2) return &update_with_avx2<Codec, G>;
#endif
  return &update_portably<Codec, G>;
}

}  // namespace

std::string_view name_of(VectorUnit unit) {
  if (unit == VectorUnit::kAvx512) return "AVX-512";
  return unit == VectorUnit::kAvx2 ? "AVX2" : "portable";
}

VectorUnit widest_vector_unit() {
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl")) {
    return VectorUnit::kAvx512;
  }
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) return VectorUnit::kAvx2;
#endif
  return VectorUnit::kPortable;
}

std::vector<VectorUnit> vector_units() {
  std::vector<VectorUnit> units;
  for (int unit = 0; unit <= static_cast<int>(widest_vector_unit()); ++unit)
    units.push_back(static_cast<VectorUnit>(unit));
  return units;
}

void update_on_cpu(const UpdateSpan& span, const UpdateCoefficients& coefficients, VectorUnit unit, UpdatePart part) {
  with_master(span.format.master(), [&]<class Codec>(Codec) {
    const auto kernel = span.format.gradients == DType::kFp32 ? kernel_for<Codec, float>(unit)
                                                              : kernel_for<Codec, typename Codec::Weight>(unit);
    parallel_blocks(span.count, kElementsATask,
                    [&](int64_t begin, int64_t end) { kernel(span, coefficients, part, begin, end); });
  });
}

void update(const UpdateSpan& span, const UpdateCoefficients& coefficients, [[maybe_unused]] void* cuda_stream) {
#ifdef SPILLWAY_HAS_CUDA
  if (cuda_stream != nullptr) return update_on_gpu(span, coefficients, cuda_stream);
#endif
  update_on_cpu(span, coefficients, widest_vector_unit());
}

}  // namespace spillway

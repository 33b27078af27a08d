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
template <int kStep = kElementsAStep, class T>
SPILLWAY_INLINE void prefetch_step(const T* at) {
  for (size_t line = 0; line < kStep * sizeof(T); line += 64) {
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

  // Updates `count` elements. Their stored moments are given, to be fetched ahead too.
  template <int kStep = kElementsAStep, class Step, class... Stored>
  SPILLWAY_INLINE void apply(int count, const Step& step, const Stored*... moments) const {
    for (int begin = 0; begin < count; begin += kStep) {
      prefetch_step<kStep>(weights + begin);
      prefetch_step<kStep>(gradients + begin);
      if constexpr (Codec::kHasExtra) prefetch_step<kStep>(extra + begin);
      (prefetch_step<kStep>(moments + begin), ...);
      const int end = std::min(count, begin + kStep);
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
  float* first = span.first_moments.from<float>(at);
  float* second = span.second_moments.from<float>(at);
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

// On moments of 16 bits, which may be a decoded copy of the stored ones.
template <Moments kFormat, class Codec, class G, class Stored>
SPILLWAY_INLINE void update_compact(const Elements<Codec, G>& elements, RandomKey key, const UpdateCoefficients c,
                                    int count, Bf16* first, Bf16* second, const Stored* stored_first,
                                    const Stored* stored_second) {
  const auto step = [&](int i, float w, float g) {
    float own_first = widen(first[i]);
    float own_second = widen(second[i]);
    const float updated = adamw_step(c, w, g, own_first, own_second);
    const uint32_t random = key.bits(elements.index + i);
    first[i].bits = rounded_moment<kFormat, 0>(own_first, random).bits;
    second[i].bits = rounded_moment<kFormat, 1>(own_second, random).bits;
    return updated;
  };
  // Arithmetic bounds this loop, and it takes long to set up.
  elements.template apply<kBlockElements>(count, step, stored_first, stored_second);
}

// The moments are decoded a block at a time, within the first-level cache.
template <class Codec, class G>
SPILLWAY_INLINE void update_int8(const UpdateSpan& span, const UpdateCoefficients c, int64_t begin, int64_t end) {
  alignas(64) std::array<Bf16, kBlockElements> first;
  alignas(64) std::array<Bf16, kBlockElements> second;
  for (int64_t at = begin; at < end; at += kBlockElements) {
    const auto count = static_cast<int>(std::min<int64_t>(kBlockElements, end - at));
    auto* first_codes = span.first_moments.from<uint8_t>(at);
    auto* second_codes = span.second_moments.from<uint8_t>(at);
    uint16_t& first_top = span.first_moments.tops[at / kBlockElements];
    uint16_t& second_top = span.second_moments.tops[at / kBlockElements];
    Int8Codec<0>::unpack(first_codes, first_top, count, first.data());
    Int8Codec<1>::unpack(second_codes, second_top, count, second.data());
    update_compact<Moments::kInt8>(Elements<Codec, G>(span, at), span.moment_key, c, count, first.data(), second.data(),
                                   first_codes, second_codes);
    first_top = Int8Codec<0>::pack(first.data(), count, first_codes);
    second_top = Int8Codec<1>::pack(second.data(), count, second_codes);
  }
}

template <class Codec, class G>
SPILLWAY_INLINE void update_range(const UpdateSpan& span, const UpdateCoefficients c, UpdatePart part, int64_t begin,
                                  int64_t end) {
  const auto count = static_cast<int>(end - begin);
  if (part != UpdatePart::kWhole) return update_half<Codec, G>(span, c, part, begin, count);
  const Elements<Codec, G> elements(span, begin);
  switch (span.format.moments) {
    case Moments::kNone:
      return elements.apply(count, [&](int, float w, float g) { return sgd_step(c, w, g); });
    case Moments::kFp32: {
      auto* first = span.first_moments.from<float>(begin);
      auto* second = span.second_moments.from<float>(begin);
      const auto step = [&](int i, float w, float g) { return adamw_step(c, w, g, first[i], second[i]); };
      return elements.apply(count, step, first, second);
    }
    case Moments::kBf16: {
      auto* first = span.first_moments.from<Bf16>(begin);
      auto* second = span.second_moments.from<Bf16>(begin);
      return update_compact<Moments::kBf16>(elements, span.moment_key, c, count, first, second, first, second);
    }
    case Moments::kInt8:
      return update_int8<Codec, G>(span, c, begin, end);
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

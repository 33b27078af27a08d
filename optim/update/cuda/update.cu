#include "optim/update/cuda/moment_share.cuh"
#include "optim/update/update.h"

namespace spillway {
namespace {

constexpr int kThreads = 256;

template <class T>
__device__ void clear_from(int first, Eight<T>& values) {
  if (first >= kWide) return;
  asm volatile("");  // Keeps this a branch, which almost every thread skips.
  for (int i = 0; i < kWide; ++i) values.at[i] = i < first ? values.at[i] : T{};
}

// Whole blocks are loaded and stored. Elements of the padding keep their zeros, whatever their gradient holds.
template <class Codec, class G, Moments kFormat>
__global__ void __launch_bounds__(kThreads) update_kernel(UpdateSpan span, UpdateCoefficients c) {
  using Weight = typename Codec::Weight;
  using Extra = typename Codec::Extra;
  const int64_t first = (int64_t{blockIdx.x} * kThreads + threadIdx.x) * kWide;
  if (first >= round_up(span.count, kBlockElements)) return;
  const auto real = static_cast<int>(min(span.count - first, int64_t{kWide}));
  const auto index = static_cast<uint32_t>(span.first_index + first);
  auto weights = Eight<Weight>::load(reinterpret_cast<Weight*>(span.weights) + first);
  auto gradients = Eight<G>::load(reinterpret_cast<const G*>(span.gradients) + first);
  Eight<Extra> extra;
  if constexpr (Codec::kHasExtra) extra = Eight<Extra>::load(reinterpret_cast<Extra*>(span.extra) + first);

  float m[kWide], v[kWide];
  const MomentShare<kFormat, 0> first_moments(span.first_moments, first);
  const MomentShare<kFormat, 1> second_moments(span.second_moments, first);
  if constexpr (kFormat != Moments::kNone) {
    first_moments.load(m);
    second_moments.load(v);
  }
  clear_from(real, gradients);

  uint32_t random[kWide];
  for (int i = 0; i < kWide; ++i) {
    const float old = Codec::load(weights.at, extra.at, i);
    const float updated =
        kFormat == Moments::kNone ? sgd_step(c, old, gradients[i]) : adamw_step(c, old, gradients[i], m[i], v[i]);
    Codec::store(updated, span.weight_key.bits(index + i), weights.at, extra.at, i);
    random[i] = span.moment_key.bits(index + i);
  }
  if constexpr (kFormat != Moments::kNone) {
    first_moments.store(m, random);
    second_moments.store(v, random);
  }
  clear_from(real, weights);
  if constexpr (Codec::kHasExtra) clear_from(real, extra);
  weights.store(reinterpret_cast<Weight*>(span.weights) + first);
  if constexpr (Codec::kHasExtra) extra.store(reinterpret_cast<Extra*>(span.extra) + first);
}

template <class Codec, class G>
auto kernel_for(Moments format) {
  if (format == Moments::kNone) return update_kernel<Codec, G, Moments::kNone>;
  if (format == Moments::kBf16) return update_kernel<Codec, G, Moments::kBf16>;
  return format == Moments::kInt8 ? update_kernel<Codec, G, Moments::kInt8> : update_kernel<Codec, G, Moments::kFp32>;
}

}  // namespace

void update_on_gpu(const UpdateSpan& span, const UpdateCoefficients& coefficients, void* cuda_stream) {
  with_master(span.format.master(), [&]<class Codec>(Codec) {
    const auto kernel = span.format.gradients == DType::kFp32
                            ? kernel_for<Codec, float>(span.format.moments)
                            : kernel_for<Codec, typename Codec::Weight>(span.format.moments);
    const int64_t blocks = ceil_div<int64_t>(span.count, kThreads * kWide);
    kernel<<<blocks, kThreads, 0, static_cast<cudaStream_t>(cuda_stream)>>>(span, coefficients);
  });
  check_launch("update");
}

}  // namespace spillway

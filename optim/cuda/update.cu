#include "optim/update.h"
#include "runtime/cuda/vectors.cuh"

namespace spillway {
namespace {

constexpr int kThreads = 256;
static_assert(32 * kWide == kBlockElements, "a warp holds one block");

template <class T>
using Eight = Vector<T, kWide>;

// One thread's elements of one moment.
template <Moments kFormat, int kMoment>
class MomentShare {
 public:
  using Stored = std::conditional_t<kFormat == Moments::kFp32, float,
                                    std::conditional_t<kFormat == Moments::kBf16, Bf16, uint8_t>>;
  using Codec = Int8Codec<kMoment>;

  __device__ MomentShare(MomentPlane plane, int64_t first) : plane_(plane), first_(first) {
    stored_ = Eight<Stored>::load(reinterpret_cast<Stored*>(plane.values) + first);
    if constexpr (kFormat == Moments::kInt8) top_ = plane.tops[first / kBlockElements];
  }

  __device__ float operator[](int i) const {
    if constexpr (kFormat == Moments::kInt8) {
      return Codec::unpack(stored_.at[i], top_);
    } else {
      return stored_[i];
    }
  }

  __device__ void store(const float (&values)[kWide], const uint32_t (&random)[kWide]) {
    if constexpr (kFormat == Moments::kInt8) {
      int32_t codes[kWide];
      int32_t top = 0;
      for (int i = 0; i < kWide; ++i) top = max(top, codes[i] = Codec::code(values[i], random[i] >> (16 * kMoment)));
      top = __reduce_max_sync(~0U, top);
      __syncwarp();  // Every lane has read the old top.
      if (first_ % kBlockElements == 0) plane_.tops[first_ / kBlockElements] = static_cast<uint16_t>(top);
      for (int i = 0; i < kWide; ++i) stored_.at[i] = Codec::pack(values[i], codes[i], top);
    } else {
      for (int i = 0; i < kWide; ++i) stored_.at[i] = narrow_randomly<Stored>(values[i], random[i] >> (16 * kMoment));
    }
    stored_.store(reinterpret_cast<Stored*>(plane_.values) + first_);
  }

 private:
  MomentPlane plane_;
  int64_t first_;
  Eight<Stored> stored_;
  int32_t top_ = 0;
};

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
  const auto gradients = Eight<G>::load(reinterpret_cast<const G*>(span.gradients) + first);
  Eight<Extra> extra;
  if constexpr (Codec::kHasExtra) extra = Eight<Extra>::load(reinterpret_cast<Extra*>(span.extra) + first);

  float updated[kWide];
  if constexpr (kFormat == Moments::kNone) {
    for (int i = 0; i < kWide; ++i) updated[i] = sgd_step(c, Codec::load(weights.at, extra.at, i), gradients[i]);
  } else {
    MomentShare<kFormat, 0> first_moments(span.first_moments, first);
    MomentShare<kFormat, 1> second_moments(span.second_moments, first);
    float m[kWide], v[kWide];
    uint32_t random[kWide];
    for (int i = 0; i < kWide; ++i) {
      m[i] = first_moments[i];
      v[i] = second_moments[i];
      updated[i] = adamw_step(c, Codec::load(weights.at, extra.at, i), i < real ? gradients[i] : 0.0F, m[i], v[i]);
      random[i] = span.moment_key.bits(index + i);
    }
    first_moments.store(m, random);
    second_moments.store(v, random);
  }
  for (int i = 0; i < kWide; ++i) {
    Codec::store(i < real ? updated[i] : 0.0F, span.weight_key.bits(index + i), weights.at, extra.at, i);
  }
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

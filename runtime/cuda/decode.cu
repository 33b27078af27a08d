#include <type_traits>

#include "runtime/base/codes.h"
#include "runtime/cuda/on_stream.h"
#include "runtime/cuda/vectors.cuh"
#include "runtime/kernels/decode.h"

namespace spillway {
namespace {

constexpr int kThreads = 256;
constexpr int kVectorsAThread = 4;  // All their loads are under way before the first store.

template <class Code, class T>
__global__ void __launch_bounds__(kThreads)
    decode_vectors_kernel(const std::byte* __restrict__ blocks, uint64_t first, uint64_t count, T* __restrict__ out) {
  constexpr int kBits = 8 / Code::kCodesAByte;
  using Word = std::conditional_t<kBits == 4, uint32_t, uint64_t>;
  const auto place = [](int i) {
    return ((uint64_t{blockIdx.x} * kVectorsAThread + i) * kThreads + threadIdx.x) * kWide;
  };
  Word words[kVectorsAThread];
  float scales[kVectorsAThread];
#pragma unroll
  for (int i = 0; i < kVectorsAThread; ++i) {
    const uint64_t index = first + (place(i) < count ? place(i) : 0);
    words[i] = *reinterpret_cast<const Word*>(blocks + Code::code_offset(index));
    scales[i] = Code::scale(blocks, index);
  }
  __shared__ float values[16];  // A bank each, so no lookups collide.
  if constexpr (kBits == 4) {
    if (threadIdx.x == 0) {
#pragma unroll
      for (uint32_t code = 0; code < 16; ++code) values[code] = Code::value(code);
    }
    __syncthreads();
  }
#pragma unroll
  for (int i = 0; i < kVectorsAThread; ++i) {
    Vector<T, kWide> vector;
#pragma unroll
    for (int j = 0; j < kWide; ++j) {
      const uint32_t code = static_cast<uint32_t>(words[i] >> (kBits * j)) & ((1U << kBits) - 1);
      vector.set(j, (kBits == 4 ? values[code] : Code::value(code)) * scales[i]);
    }
    if (place(i) < count) vector.store(out + place(i));
  }
}

template <class Code, class T>
__global__ void decode_elements_kernel(const std::byte* blocks, uint64_t first, uint64_t count, T* out) {
  const uint64_t index = uint64_t{blockIdx.x} * kThreads + threadIdx.x;
  if (index < count) out[index] = Code::template element<T>(blocks, first + index);
}

template <class Code, class T>
void launch(const std::byte* blocks, int64_t first, Matrix out, cudaStream_t stream) {
  const int64_t count = out.rows * out.cols;
  const bool wide = first % kWide == 0 && count % kWide == 0 && reinterpret_cast<uintptr_t>(out.data) % 16 == 0;
  const auto grid = static_cast<uint32_t>(ceil_div<int64_t>(count, kThreads * (wide ? kVectorsAThread * kWide : 1)));
  auto* kernel = wide ? decode_vectors_kernel<Code, T> : decode_elements_kernel<Code, T>;
  kernel<<<grid, kThreads, 0, stream>>>(blocks, first, count, out.row<T>(0));
}

class CudaDecodeKernels final : public OnStream<DecodeKernels> {
 public:
  using OnStream::OnStream;

  void decode(Codes codes, const std::byte* blocks, int64_t first, Matrix out) override {
    with_codes(codes, [&]<class Code>(Code) {
      with_type(out.type, [&]<class T>(T) { launch<Code, T>(blocks, first, out, stream_); });
    });
    check_launch("decoding weights");
  }
};

}  // namespace

std::unique_ptr<DecodeKernels> DecodeKernels::on_cuda(const KernelContext& context) {
  return std::make_unique<CudaDecodeKernels>(context);
}

}  // namespace spillway

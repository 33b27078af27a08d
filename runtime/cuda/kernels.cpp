#include "runtime/cuda/kernels.h"

#include "runtime/cuda/cublas_products.h"
#include "runtime/cuda/cudnn_attention.h"
#include "runtime/cuda/hopper/grouped_products.h"

namespace spillway {

CudaKernels::CudaKernels(cudaStream_t stream, bool deterministic, const std::filesystem::path& cache_folder)
    : stream_(stream),
      deterministic_(deterministic),
      products_(std::make_unique<CublasProducts>(stream, !deterministic, cache_folder)),
      grouped_products_(std::make_unique<GroupedProducts>(stream)),
      attention_(std::make_unique<CudnnAttention>(stream, *this)) {
  void* counts = nullptr;
  check(cudaHostAlloc(&counts, kMostExperts * sizeof(int32_t), cudaHostAllocMapped), "pinning the experts' counts");
  counts_.reset(static_cast<int32_t*>(counts));
}

CudaKernels::~CudaKernels() = default;

void CudaKernels::fill(std::byte* data, int64_t bytes, uint8_t value) {
  check(cudaMemsetAsync(data, value, bytes, stream_), "cudaMemsetAsync");
}

void CudaKernels::multiply(const Product& product) { products_->multiply(product); }

bool CudaKernels::multiply_experts(const ExpertProducts& products) { return grouped_products_->multiply(products); }

bool CudaKernels::fused_attention(const AttentionPiece& piece) { return attention_->forward(piece); }

// cuDNN sums the queries' gradient with atomic additions, in an order that varies.
bool CudaKernels::fused_attention_backward(const AttentionPiece& piece) {
  return !deterministic_ && attention_->backward(piece);
}

}  // namespace spillway

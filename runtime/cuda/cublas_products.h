#pragma once

#include <cublasLt.h>

#include <array>
#include <map>
#include <vector>

#include "runtime/cuda/check.h"
#include "runtime/io/choice_cache.h"
#include "runtime/kernels/product.h"

namespace spillway {

// Matrix products through cuBLASLt. With `measure`, the first calls of a large shape each try another of the library's
// candidates under a timer, and later calls use the fastest. The trials are the step's own products, so tuning costs
// next to nothing and sees the clocks of real training. Later runs find the choices in `cache_folder`.
class CublasProducts final : public ProductKernels {
 public:
  CublasProducts(cudaStream_t stream, bool measure, const std::filesystem::path& cache_folder);
  void multiply(const Product& product) override;
  void multiply_fp8(const Fp8Product& product) override;

 private:
  struct Descriptors;

  struct Trial {
    OwnedEvent start;
    OwnedEvent end;
    double flops = 0;
  };

  struct Choice {
    std::string name;  // In the cache.
    std::vector<cublasLtMatmulAlgo_t> candidates;
    std::vector<Trial> trials;  // Trial i ran candidate i % candidates.size().
    int64_t calls = 0;
    double flops = 0;
  };

  using Key = std::array<int64_t, 12>;

  void multiply(const Product& product, const Descriptors& descriptors);
  Choice& choice_for(const Product& product, const Descriptors& descriptors, bool measured);
  std::vector<cublasLtMatmulAlgo_t> candidates(const Product& product, const Descriptors& descriptors, int most) const;
  cublasStatus_t run(const Product& product, const Descriptors& descriptors, const cublasLtMatmulAlgo_t& algorithm);
  void settle(Choice& choice);

  cudaStream_t stream_;
  bool measure_;
  Owned<cublasLtHandle_t, cublasLtDestroy> handle_;
  Owned<void*, cudaFree> workspace_;
  ChoiceCache cache_;
  double measurable_flops_ = 0;  // So far.
  std::map<Key, Choice> measured_;
  std::map<Key, Choice> suggested_;
};

}  // namespace spillway

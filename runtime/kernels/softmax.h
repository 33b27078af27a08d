#pragma once

#include "runtime/base/matrix.h"
#include "runtime/kernels/family.h"

namespace spillway {

// Which keys each row of a block of scores sees. Rows cycle through `queries` queries, one cycle a head.
struct CausalBand {
  int64_t queries = 0;
  int64_t first_query = 0;  // Counted from the block's first key.
  int64_t window = 0;
  int64_t all_keys = 0;  // If not 0, every query sees this many, later ones too.

  SPILLWAY_INLINE int64_t end(int64_t row) const { return all_keys > 0 ? all_keys : first_query + row % queries + 1; }
  SPILLWAY_INLINE int64_t begin(int64_t row) const { return window > 0 && end(row) > window ? end(row) - window : 0; }
};

// One more score for each row of a block, whose key has the value zero. Cycle i has column i * step of both matrices.
struct SoftmaxSinks {
  Matrix scores;  // One row, of the probabilities' type; null where there are none.
  Matrix shares;  // fp32, a row for each query, and treated like the probabilities. softmax() can do without.
  int64_t queries = 0;
  int64_t step = 0;

  template <class T>
  SPILLWAY_INLINE T score(int64_t row) const {
    return scores.row<T>(0)[row / queries * step];
  }
  SPILLWAY_INLINE float& share(int64_t row) const { return shares.row<float>(row % queries)[row / queries * step]; }
};

class SoftmaxKernels : public KernelFamily {
 public:
  static std::unique_ptr<SoftmaxKernels> on_cpu();
  static std::unique_ptr<SoftmaxKernels> on_cuda(const KernelContext& context);

  virtual void softmax(Matrix scores, const CausalBand& band, Matrix probabilities, const SoftmaxSinks& sinks) = 0;
  // Replaces the probabilities by the gradient of the scores.
  virtual void softmax_backward(Matrix probability_gradient, Matrix probabilities, const SoftmaxSinks& sinks) = 0;
};

}  // namespace spillway

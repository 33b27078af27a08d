#pragma once

#include "runtime/base/matrix.h"
#include "runtime/kernels/family.h"
#include "runtime/kernels/row_starts.h"

namespace spillway {

class EmbeddingKernels : public KernelFamily {
 public:
  static std::unique_ptr<EmbeddingKernels> on_cpu();
  static std::unique_ptr<EmbeddingKernels> on_cuda(const KernelContext& context);

  virtual void embed(const int32_t* ids, Matrix table, Matrix out) = 0;
  // Adds to the sink's rows. `order` lists the tokens sorted by id.
  virtual void embed_backward(const int32_t* ids, const int32_t* order, Matrix out_gradient, int32_t padding_id,
                              const GradientSink& sink) = 0;
  // For a split vocabulary. Ids become rows of this rank's table, or -1, which the embedding's kernels take as zeros.
  virtual void localize_ids(const int32_t* ids, int64_t tokens, int32_t first, int32_t count, int32_t* out) = 0;
  // Row i of the sink gets the sum over the micro-batch's rows of their token i.
  virtual void sum_by_position(Matrix x, const RowStarts& rows, const GradientSink& sink) = 0;
};

}  // namespace spillway

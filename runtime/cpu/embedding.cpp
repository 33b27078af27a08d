#include <algorithm>

#include "runtime/cpu/rows.h"
#include "runtime/kernels/embedding.h"

namespace spillway {
namespace {

class CpuEmbeddingKernels final : public EmbeddingKernels {
 public:
  void embed(const int32_t* ids, Matrix table, Matrix out) override {
    for_each_row(out, [&]<class T>(T, int64_t row) {
      if (ids[row] < 0) {
        std::fill_n(out.row<T>(row), out.cols, T{});
      } else {
        std::copy_n(table.row<T>(ids[row]), out.cols, out.row<T>(row));
      }
    });
  }

  void embed_backward(const int32_t* ids, const int32_t* order, Matrix out_gradient, int32_t padding_id,
                      const GradientSink& sink) override {
    with_type(sink.values.type, [&]<class G>(G) {
      for_each_row(out_gradient, [&]<class T>(T, int64_t first) {
        const int32_t id = ids[order[first]];
        if (id < 0 || id == padding_id || (first > 0 && ids[order[first - 1]] == id)) return;
        int64_t end = first;
        while (end < out_gradient.rows && ids[order[end]] == id) ++end;
        G* out = sink.values.row<G>(id);
        for (int64_t i = 0; i < out_gradient.cols; ++i) {
          float sum = 0;
          for (int64_t use = first; use < end; ++use) sum += widen(out_gradient.row<T>(order[use])[i]);
          out[i] = narrow_randomly<G>(widen(out[i]) + sum, sink.key.bits(id * out_gradient.cols + i));
        }
      });
    });
  }

  void localize_ids(const int32_t* ids, int64_t tokens, int32_t first, int32_t count, int32_t* out) override {
    for (int64_t i = 0; i < tokens; ++i) out[i] = ids[i] >= first && ids[i] - first < count ? ids[i] - first : -1;
  }

  void sum_by_position(Matrix x, const RowStarts& rows, const GradientSink& sink) override {
    with_type(sink.values.type, [&]<class G>(G) {
      for_each_row(x.type, sink.values.rows, x.cols * rows.rows, [&]<class T>(T, int64_t position) {
        G* out = sink.values.row<G>(position);
        for (int64_t i = 0; i < x.cols; ++i) {
          float sum = 0;
          for (int64_t row = 0; row < rows.rows; ++row) {
            const int64_t token = rows.starts[row] + position;
            if (token < rows.starts[row + 1]) sum += widen(x.row<T>(token)[i]);
          }
          out[i] = sink.accumulate ? narrow_randomly<G>(widen(out[i]) + sum, sink.key.bits(position * x.cols + i))
                                   : narrow<G>(sum);
        }
      });
    });
  }
};

}  // namespace

std::unique_ptr<EmbeddingKernels> EmbeddingKernels::on_cpu() { return std::make_unique<CpuEmbeddingKernels>(); }

}  // namespace spillway

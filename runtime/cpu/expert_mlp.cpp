#include "runtime/kernels/expert_mlp.h"

#include <cstring>
#include <numeric>

#include "runtime/cpu/rows.h"
#include "runtime/cpu/sigmoid.h"
#include "runtime/kernels/glu.h"
#include "runtime/kernels/product.h"
#include "runtime/kernels/sums.h"

namespace spillway {
namespace {

// One expert of a run.
struct Expert {
  int64_t first_row = 0;  // Among the run's matrices.
  int64_t first_slot = 0;
  Matrix gathered;  // Its slots' tokens.
  const int32_t* sources = nullptr;

  Matrix slots_of(Matrix sorted) const { return sorted.row_range(first_slot, gathered.rows); }
};

// Calls body(expert, the rest of the workspace) for matrices of `rows` each. No expert has a token twice.
template <class Body>
void for_each_expert(Matrix tokens, const ExpertSlots& slots, int64_t all_rows, int64_t rows, Workspace workspace,
                     const Body& body) {
  const Matrix room = workspace.take(tokens.type, tokens.rows, tokens.cols);
  const int32_t* count = slots.counts + slots.first_expert;
  int64_t first_slot = std::reduce(slots.counts, count, int64_t{0});
  for (int64_t first_row = 0; first_row < all_rows; first_row += rows, first_slot += *count++) {
    const Expert expert{first_row, first_slot, room.row_range(0, *count), slots.sources + first_slot};
    for_each_row(expert.gathered, [&]<class T>(T, int64_t row) {
      std::memcpy(room.row<T>(row), tokens.row<T>(expert.sources[row] / slots.top_k), tokens.cols * sizeof(T));
    });
    body(expert, workspace);
  }
}

class CpuExpertMlp final : public ExpertMlpKernels {
 public:
  void widen_and_gate(const Gating& gating, Matrix x, const ExpertSlots& slots, Matrix matrices, Matrix gate_up,
                      Matrix gated_out, Workspace workspace) override {
    const int64_t width = gated_out ? gated_out.cols : gate_up.cols / 2;
    for_each_expert(x, slots, matrices.rows, 2 * width, workspace, [&](const Expert& expert, Workspace rest) {
      if (expert.gathered.rows == 0) return;
      const Matrix both = gate_up ? expert.slots_of(gate_up) : rest.take(x.type, expert.gathered.rows, 2 * width);
      products_->multiply({.a = expert.gathered,
                           .b = matrices.row_range(expert.first_row, both.cols),
                           .out = both,
                           .transpose_b = true});
      if (!gated_out) return;
      for_each_row(both, [&]<class T>(T, int64_t row) {
        const T* in = both.row<T>(row);
        T* out = gated_out.row<T>(expert.first_slot + row);
        const float weight = slots.weights[expert.sources[row]];
        for (int64_t i = 0; i < width; ++i)
          out[i] = narrow<T>(gated(gating, widen(in[i]), widen(in[width + i]), exact_sigmoid).value * weight);
      });
    });
  }

  void gate_backward(const Gating& gating, Matrix out_gradient, const ExpertSlots& slots, Matrix matrices,
                     Matrix gate_up, Matrix gated_out, Matrix parts, Workspace workspace) override {
    const int64_t width = matrices.cols;
    const int64_t hidden = out_gradient.cols;
    for_each_expert(out_gradient, slots, matrices.rows, hidden, workspace, [&](const Expert& expert, Workspace rest) {
      if (expert.gathered.rows == 0) return;
      const Matrix of_gated = rest.take(gate_up.type, expert.gathered.rows, width);
      products_->multiply({.a = expert.gathered, .b = matrices.row_range(expert.first_row, hidden), .out = of_gated});
      for_each_row(of_gated, [&]<class T>(T, int64_t row) {
        T* in = gate_up.row<T>(expert.first_slot + row);
        const int32_t source = expert.sources[row];
        const float weight = slots.weights[source];
        for (int64_t part = 0; part < parts.rows; ++part) {
          double along = 0;
          for (int64_t i = part * kPartColumns; i < std::min(width, (part + 1) * kPartColumns); ++i) {
            const Gated result = gated(gating, widen(in[i]), widen(in[width + i]), exact_sigmoid);
            const float gradient = widen(of_gated.row<T>(row)[i]);
            along += gradient * result.value;
            in[i] = narrow<T>(gradient * weight * result.by_gate);
            in[width + i] = narrow<T>(gradient * weight * result.by_up);
            if (gated_out) gated_out.row<T>(expert.first_slot + row)[i] = narrow<T>(result.value * weight);
          }
          parts.row<float>(part)[source] = static_cast<float>(along);
        }
      });
    });
  }

  void weight_gradient(Matrix tokens, const ExpertSlots& slots, Matrix sorted, bool transposed,
                       const GradientSink& sink, Workspace workspace) override {
    const int64_t rows = transposed ? sorted.cols : tokens.cols;
    for_each_expert(tokens, slots, sink.values.rows, rows, workspace, [&](const Expert& expert, Workspace rest) {
      const Matrix sum = sink.values.row_range(expert.first_row, rows);
      if (expert.gathered.rows == 0) {
        if (!sink.accumulate) std::memset(sum.data, 0, sum.bytes());
        return;
      }
      const bool rounds = sink.accumulate && sum.type != DType::kFp32;
      const Matrix term = rounds ? rest.take(sum.type, sum.rows, sum.cols) : sum;
      products_->multiply({.a = transposed ? expert.slots_of(sorted) : expert.gathered,
                           .b = transposed ? expert.gathered : expert.slots_of(sorted),
                           .out = term,
                           .transpose_a = true,
                           .addend = sink.accumulate && !rounds ? sum : Matrix{}});
      if (rounds) sums_->accumulate(term, sum, sink.key, expert.first_row * sum.cols);
    });
  }

 private:
  std::unique_ptr<ProductKernels> products_ = ProductKernels::on_cpu();
  std::unique_ptr<SumKernels> sums_ = SumKernels::on_cpu();
};

}  // namespace

std::unique_ptr<ExpertMlpKernels> ExpertMlpKernels::on_cpu() { return std::make_unique<CpuExpertMlp>(); }

}  // namespace spillway

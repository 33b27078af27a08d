#include <algorithm>
#include <numeric>

#include "runtime/cpu/rows.h"
#include "runtime/kernels/expert_terms.h"

namespace spillway {
namespace {

Matrix slots_of(int64_t expert, Matrix sorted, const int32_t* counts) {
  return sorted.row_range(std::reduce(counts, counts + expert, int64_t{0}), counts[expert]);
}

class CpuExpertTermKernels final : public ExpertTermKernels {
 public:
  void add_biases(Matrix sorted, const int32_t* counts, Matrix biases) override {
    for_each_row(sorted.type, biases.rows, sorted.rows * sorted.cols / biases.rows, [&]<class T>(T, int64_t expert) {
      const Matrix mine = slots_of(expert, sorted, counts);
      for (int64_t slot = 0; slot < mine.rows; ++slot) {
        T* row = mine.row<T>(slot);
        for (int64_t i = 0; i < mine.cols; ++i) row[i] = narrow<T>(widen(row[i]) + widen(biases.row<T>(expert)[i]));
      }
    });
  }

  void sum_by_expert(Matrix sorted, const int32_t* counts, Matrix sums) override {
    for_each_row(sorted.type, sums.rows, sorted.rows * sorted.cols / sums.rows, [&]<class T>(T, int64_t expert) {
      const Matrix mine = slots_of(expert, sorted, counts);
      std::fill_n(sums.row<float>(expert), sums.cols, 0.0F);
      for (int64_t slot = 0; slot < mine.rows; ++slot) {
        for (int64_t i = 0; i < mine.cols; ++i) sums.row<float>(expert)[i] += widen(mine.row<T>(slot)[i]);
      }
    });
  }

  void scale_slots(const float* weights, std::span<const int32_t> experts, Matrix scales, float* out) override {
    for_each_row(scales.type, std::ssize(experts), 1,
                 [&]<class T>(T, int64_t slot) { out[slot] = weights[slot] * widen(scales.row<T>(0)[experts[slot]]); });
  }

  void sum_slots(const float* a, const float* b, std::span<const int32_t> experts, std::span<float> sums) override {
    std::ranges::fill(sums, 0.0F);
    for (size_t slot = 0; slot < experts.size(); ++slot) sums[experts[slot]] += a[slot] * b[slot];
  }
};

}  // namespace

std::unique_ptr<ExpertTermKernels> ExpertTermKernels::on_cpu() { return std::make_unique<CpuExpertTermKernels>(); }

}  // namespace spillway

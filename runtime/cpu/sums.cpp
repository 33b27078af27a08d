#include <algorithm>
#include <array>

#include "runtime/base/power_sum.h"
#include "runtime/cpu/rows.h"
#include "runtime/host/parallel.h"
#include "runtime/kernels/sums.h"

namespace spillway {
namespace {

class CpuSumKernels final : public SumKernels {
 public:
  void accumulate(Matrix term, Matrix sum, RandomKey key, int64_t first) override {
    for_each_row(sum, [&]<class T>(T, int64_t row) {
      for (int64_t i = 0; i < sum.cols; ++i) {
        const float total = widen(sum.row<T>(row)[i]) + widen(term.row<T>(row)[i]);
        sum.row<T>(row)[i] = narrow_randomly<T>(total, key.bits(first + row * sum.cols + i));
      }
    });
  }

  void partial_sums(Matrix x, Matrix partials) override {
    for_each_row(x.type, partials.rows, x.cols * x.rows / partials.rows, [&]<class T>(T, int64_t lane) {
      auto* sums = partials.row<float>(lane);
      std::fill_n(sums, x.cols, 0.0F);
      for (int64_t row = lane; row < x.rows; row += partials.rows) {
        for (int64_t i = 0; i < x.cols; ++i) sums[i] += widen(x.row<T>(row)[i]);
      }
    });
  }

  void sum_partials(Matrix partials, const GradientSink& sink) override {
    for_each_row(sink.values.type, partials.cols, partials.rows, [&]<class T>(T, int64_t column) {
      float sum = 0;
      for (int64_t row = 0; row < partials.rows; ++row) sum += partials.row<float>(row)[column];
      T& out = sink.values.row<T>(0)[column];
      out = sink.accumulate ? narrow_randomly<T>(widen(out) + sum, sink.key.bits(column)) : narrow<T>(sum);
    });
  }

  void power_sum(Matrix x, double p, std::span<double> partials, double* out) override {
    const int64_t count = x.rows * x.cols;
    const int64_t block = std::max<int64_t>(16384, ceil_div<int64_t>(count, std::ssize(partials)));
    with_power(p, [&]<Power kPower>() {
      with_type(x.type, [&]<class T>(T) {
        parallel_blocks(count, block, [&](int64_t begin, int64_t end) {
          std::array<double, 8> lanes{};  // Independent chains, so that the additions overlap.
          for (int64_t i = begin; i < end; ++i) {
            double& lane = lanes[static_cast<size_t>(i) % lanes.size()];
            lane = join<kPower>(lane, power_term<kPower>(widen(x.row<T>(0)[i]), p));
          }
          partials[begin / block] = 0;
          for (const double lane : lanes) partials[begin / block] = join<kPower>(partials[begin / block], lane);
        });
      });
      *out = 0;
      for (const double partial : partials.first(ceil_div(count, block))) *out = join<kPower>(*out, partial);
    });
  }
};

}  // namespace

std::unique_ptr<SumKernels> SumKernels::on_cpu() { return std::make_unique<CpuSumKernels>(); }

}  // namespace spillway

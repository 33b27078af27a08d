#include "tools/bench/expert_rates.h"

#include <fmt/core.h>

#include <algorithm>
#include <numeric>
#include <tuple>
#include <vector>

#include "runtime/base/units.h"
#include "runtime/kernels/expert_mlp.h"
#include "runtime/kernels/grouped_products.h"
#include "runtime/ops/expert_path.h"
#include "tools/bench/measuring.h"

namespace spillway {
namespace {

constexpr int64_t kTokens = 32768;
constexpr int kExperts = 128;
constexpr int kTopK = 8;
constexpr int64_t kSlots = kTokens * kTopK;
constexpr int64_t kHidden = 2048;
constexpr int64_t kWidth = 768;
constexpr int64_t kArenaBytes = 5 * kGiB;

// For each slot. An expert's popularity is between one and four times the least.
std::vector<int32_t> uneven_choices() {
  std::vector<int32_t> chosen;
  for (uint32_t draw = 0; std::ssize(chosen) < kSlots; ++draw) {
    const auto expert = static_cast<int32_t>(RandomKey{1}.bits(draw) % kExperts);
    const bool is_new = std::find(chosen.end() - std::ssize(chosen) % kTopK, chosen.end(), expert) == chosen.end();
    if (is_new && RandomKey{2}.bits(draw) % 2048 < 512 + RandomKey{3}.bits(expert) % 1536) chosen.push_back(expert);
  }
  return chosen;
}

class ExpertBench : Bench {
 public:
  explicit ExpertBench(Backend& backend) : Bench(backend, kArenaBytes) {
    const std::vector<int32_t> chosen = uneven_choices();
    std::vector<int32_t> counts(kExperts);
    for (const int32_t expert : chosen) ++counts[expert];
    std::vector<int32_t> sources(kSlots);
    std::iota(sources.begin(), sources.end(), 0);
    std::ranges::stable_sort(sources, {}, [&](int32_t slot) { return chosen[slot]; });
    slots_ = {upload(counts), upload(sources), upload(std::vector<float>(kSlots, 1)), kTopK};
  }

  std::string run() {
    if (ops::choose_experts(backend_.device().abilities, DType::kBf16, 2 * kWidth, kHidden).path ==
        ops::ExpertPath::kHopper) {
      measure_fused();
      measure_grouped("CUTLASS", kernels_->of<HopperGroupedProducts>());
    }
    measure_grouped("portable", kernels_->of<PortableGroupedProducts>());
    return table_;
  }

 private:
  void measure_fused() {
    auto& mlp = kernels_->of<ExpertMlpKernels>();
    const Matrix x = wide_.row_range(0, kTokens);
    const Matrix parts = free_.take(DType::kFp32, kWidth / ExpertMlpKernels::kPartColumns, kSlots);
    const Matrix gate_up = result(kSlots, 2 * kWidth);
    const Matrix gated = free_.take(DType::kBf16, kSlots, kWidth);
    measure("fused", "gated", true, [&] { mlp.widen_and_gate({}, x, slots_, up_, {}, gated, free_); });
    measure("fused", "output", true, [&] { mlp.widen_and_gate({}, x, slots_, up_, gate_up, {}, free_); });
    measure("fused", "gating gradient", false,
            [&] { mlp.gate_backward({}, x, slots_, down_, gate_up, gated, parts, free_); });
    measure("fused", "weight gradient", true,
            [&] { mlp.weight_gradient(x, slots_, gate_up_, true, {result(up_.rows, up_.cols)}, free_); });
    measure("fused", "weight gradient", false,
            [&] { mlp.weight_gradient(x, slots_, gated_, false, {result(down_.rows, down_.cols)}, free_); });
  }

  void measure_grouped(std::string_view path, GroupedProducts& kernel) {
    using enum ExpertProducts::Result;
    for (const auto& [name, kind, written] : {std::tuple("output", kOutputs, &ExpertProducts::outputs),
                                              {"input gradient", kInputGradient, &ExpertProducts::inputs},
                                              {"weight gradient", kWeightGradient, &ExpertProducts::weights}}) {
      for (const bool widens : {true, false}) {
        ExpertProducts products = widens ? ExpertProducts{kind, wide_, gate_up_, up_, slots_.counts}
                                         : ExpertProducts{kind, gated_, wide_, down_, slots_.counts};
        (products.*written).data = results_.data;
        measure(path, name, widens, [&] { kernel.multiply_experts(products); });
      }
    }
  }

  void measure(std::string_view path, std::string_view name, bool widens, const std::function<void()>& body) {
    const double seconds = seconds_a_call(backend_, *stream_, 20, body);
    const auto flops = static_cast<double>((widens ? 4 : 2) * kSlots * kHidden * kWidth);
    table_ += fmt::format("{:<10}{:<13}{:<16}{:8.3f} ms{:6.0f} TFLOP/s\n", path, widens ? "gate and up" : "down", name,
                          seconds * 1e3, flops / seconds / 1e12);
  }

  template <class T>
  const T* upload(const std::vector<T>& values) {
    const Matrix room = free_.take(DType::kFp32, 1, std::ssize(values));
    stream_->copy(room.data, reinterpret_cast<const std::byte*>(values.data()), room.bytes());
    stream_->synchronize();
    return room.row<T>(0);
  }

  // Results have a place of their own, so that the operands stay random.
  Matrix result(int64_t rows, int64_t cols) const { return {results_.data, DType::kBf16, rows, cols}; }

  Matrix wide_ = random(kSlots, kHidden);
  Matrix gate_up_ = random(kSlots, 2 * kWidth);
  Matrix gated_ = random(kSlots, kWidth);
  Matrix up_ = random(2 * kWidth * kExperts, kHidden);
  Matrix down_ = random(kHidden * kExperts, kWidth);
  Matrix results_ = free_.take(DType::kBf16, kSlots, kHidden);
  ExpertSlots slots_;
  std::string table_;
};

}  // namespace

std::string measure_experts(Backend& backend) { return ExpertBench(backend).run(); }

}  // namespace spillway

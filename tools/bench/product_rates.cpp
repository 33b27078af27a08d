#include "tools/bench/product_rates.h"

#include <algorithm>
#include <array>
#include <numeric>
#include <vector>

#include "runtime/base/error.h"
#include "runtime/base/units.h"
#include "runtime/kernels/decode.h"
#include "runtime/kernels/fp8_grouped_products.h"
#include "runtime/kernels/fused_products.h"
#include "runtime/kernels/glu.h"
#include "runtime/kernels/product.h"
#include "runtime/ops/expert_path.h"
#include "runtime/ops/fp8_values.h"
#include "runtime/ops/thin_experts.h"
#include "tools/bench/measuring.h"

namespace spillway {
namespace {

using enum Fp8Format;
using enum ExpertProducts::Result;

constexpr int64_t kTokens = 16384;
constexpr int64_t kHidden = 4096;
constexpr int64_t kIntermediate = 14336;
constexpr int64_t kPartBytes = kGiB + 64 * kMiB;
constexpr int kParts = 9;  // Two of random values, one for results, and six for codes.

class ProductBench : Bench {
 public:
  explicit ProductBench(Backend& backend) : Bench(backend, kParts * kPartBytes) {
    std::vector<Bf16> values(kMiB);
    for (size_t i = 0; i < values.size(); ++i) {
      const uint32_t random = RandomKey{1}.bits(i);
      values[i] = narrow<Bf16>(static_cast<float>((random & 0xffff) + (random >> 16)) * 0x1p-16F - 1);
    }
    stream_->copy(part(0), reinterpret_cast<std::byte*>(values.data()), 2 * kMiB);
    for (int64_t at = 2 * kMiB; at < 2 * kPartBytes; at += 2 * kMiB) stream_->copy(part(0) + at, part(0), 2 * kMiB);
    stream_->synchronize();
  }

  std::string run() {
    const Matrix weight = wide(2, 2 * kIntermediate, 2 * kHidden);
    moves("device copy", 2 * weight.bytes(), [&] { stream_->copy(weight.data, part(0), weight.bytes()); });
    for (const Codes codes : {Codes::kNf4, Codes::kMxfp4, Codes::kFp8}) {
      moves(fmt::format("decoding {}", name_of(codes)),
            weight.bytes() + Encoding{.codes = codes}.bytes(weight.rows * weight.cols),
            [&] { kernels_->of<DecodeKernels>().decode(codes, part(0), 0, weight); });
    }
    if (device_.multiplies_fp8()) measure_casts();
    table_ += fmt::format("\n{:<34}{:>24}{:>24}\n", "TFLOP/s: output, input, weight", "bf16", "fp8");
    for (const auto& [rows, cols] :
         {std::pair(kHidden, kHidden), {2 * kIntermediate, kHidden}, {kHidden, kIntermediate}})
      measure_dense(rows, cols);
    measure_experts(16, 512, 5760, 2880);  // One decoded piece of gpt-oss 120B,
    measure_experts(32, 512, 2880, 2880);
    measure_experts(19, 1024, 3072, 4096);  // and of Qwen3 235B.
    measure_experts(256, 512, 1024, 2048);  // A layer of Qwen3.5 35B,
    measure_experts(256, 512, 2048, 512);
    measure_experts(128, 1024, 1536, 2048);  // and of Qwen3 30B.
    measure_experts(128, 1024, 2048, 768);
    for (const int64_t rank : {4, 16}) {
      measure_experts(256, 512, rank, 2048);
      measure_experts(256, 512, 2048, rank);
    }
    if (device_.generation() == 9) measure_fused();
    return table_;
  }

 private:
  std::byte* part(int index) const { return arena_.get() + index * kPartBytes; }
  Matrix wide(int index, int64_t rows, int64_t cols) const { return {part(index), DType::kBf16, rows, cols}; }

  Fp8Cast target(int index, Fp8Format format, int64_t rows, int64_t cols, const int32_t* counts = nullptr,
                 int runs = 1) {
    return {ops::fp8_in(part(3 + 2 * index), format, rows, cols),
            ops::fp8_in(part(4 + 2 * index), format, cols, transposed_width(rows, runs)), counts, runs};
  }

  Fp8Cast cast(int index, Fp8Format format, int64_t rows, int64_t cols, const int32_t* counts = nullptr, int runs = 1) {
    const Fp8Cast to = target(index, format, rows, cols, counts, runs);
    kernels_->of<Fp8CastKernels>().cast(wide(0, rows, cols), to);
    return to;
  }

  void measure_casts() {
    auto& casts = kernels_->of<Fp8CastKernels>();
    const Matrix x = wide(0, kTokens, kHidden);
    const Fp8Cast both = target(0, kE4m3, kTokens, kHidden);
    moves("cast", 3 * x.bytes() / 2, [&] { casts.cast(x, {.straight = both.straight}); });
    moves("cast, transposed", 3 * x.bytes() / 2, [&] { casts.cast(x, {.transposed = both.transposed}); });
    moves("cast, both ways", 2 * x.bytes(), [&] { casts.cast(x, both); });
    moves("cast of fp8 codes", x.bytes(), [&] { casts.cast_decoded(x, 0, {.transposed = both.transposed}); });
    const Matrix gate_up = wide(0, kTokens, 2 * kIntermediate);
    const Matrix gated = wide(1, kTokens, kIntermediate);
    moves("GLU with its cast", 3 * gated.bytes(),
          [&] { casts.cast_glu({}, gate_up, {}, target(0, kE4m3, kTokens, kIntermediate)); });
    const Fp8Cast gradient = target(0, kE5m2, kTokens, gate_up.cols);
    const Fp8Cast remade{.transposed = target(1, kE4m3, kTokens, kIntermediate).transposed, .site = {this}};
    moves("the same backward", 5 * gated.bytes(),
          [&] { casts.cast_glu_backward({}, gate_up, gated, {}, {}, gradient, {}); });
    moves("  with the GLU's codes", 11 * gated.bytes() / 2,
          [&] { casts.cast_glu_backward({}, gate_up, gated, {}, {}, gradient, remade); });
  }

  void measure_dense(int64_t rows, int64_t cols) {
    auto& products = kernels_->of<ProductKernels>();
    table_ += fmt::format("{:<34}", fmt::format("{} x {}", rows, cols));
    const int64_t work = kTokens * rows * cols;
    const Matrix outputs = wide(2, kTokens, rows);
    const Matrix inputs = wide(2, kTokens, cols);
    const Matrix weights = wide(2, rows, cols);
    for (const Product& product : {Product{wide(0, kTokens, cols), wide(1, rows, cols), outputs, false, true},
                                   Product{wide(0, kTokens, rows), wide(1, rows, cols), inputs},
                                   Product{wide(0, kTokens, rows), wide(1, kTokens, cols), weights, true}}) {
      multiplies(work, [&] { products.multiply(product); });
    }
    if (device_.multiplies_fp8()) {
      const Fp8Cast x = cast(0, kE4m3, kTokens, cols);
      const Fp8Cast y = cast(1, kE5m2, kTokens, rows);
      const Fp8Cast w = cast(2, kE4m3, rows, cols);
      for (const Fp8Product& product :
           {Fp8Product{x.straight, w.straight, outputs}, Fp8Product{y.straight, w.transposed, inputs},
            Fp8Product{y.transposed, x.transposed, weights, {}, {}, true}}) {
        multiplies(work, [&] { products.multiply_fp8(product); });
      }
    }
    table_ += "\n";
  }

  // The MLP's first product with its gating, and the input gradient of its second with the gating's gradient.
  void measure_fused() {
    auto& products = kernels_->of<ProductKernels>();
    auto& fused = kernels_->of<FusedProductKernels>();
    auto& glu = kernels_->of<GluKernels>();
    const Matrix x = wide(0, kTokens, kHidden);
    const Matrix up = wide(1, 2 * kIntermediate, kHidden);
    const Matrix down = wide(1, kHidden, kIntermediate);
    const Matrix gate_up = wide(2, kTokens, up.rows);
    const Matrix gated = wide(3, kTokens, down.cols);
    const int64_t work = kTokens * kHidden * kIntermediate;
    const Workspace none({});
    table_ += fmt::format("\n{:<34}{:>8}{:>8}{:>8}\n{:<34}", "TFLOP/s", "apart", "fused", "+ LoRA", "with gating");
    multiplies(2 * work, [&] {
      products.multiply({x, up, gate_up, false, true});
      glu.glu({}, gate_up, gated);
    });
    for (const FusedProduct& product : {FusedProduct{x, up}, {x, up, wide(0, kTokens, 32), wide(1, up.rows, 32)}})
      multiplies(2 * work, [&] { fused.forward_and_gate(product, {}, gate_up, gated, none); });
    table_ += fmt::format("\n{:<34}", "with the gating's gradient");
    multiplies(work, [&] {
      products.multiply({x, down, gated});
      glu.glu_backward({}, gate_up, gated, gate_up, gated);
    });
    for (const FusedProduct& product : {FusedProduct{x, down}, {x, down, wide(0, kTokens, 16), wide(1, 16, down.cols)}})
      multiplies(work, [&] { fused.backward_through_gating(product, {}, gate_up, gated, none); });
    table_ += "\n";
  }

  // Each expert has between half and one and a half times `mean` slots.
  void measure_experts(int experts, int mean, int64_t rows, int64_t cols) {
    const ops::ExpertPath path = ops::choose_experts(device_, DType::kBf16, rows, cols).path;
    if (path == ops::ExpertPath::kApart) return;
    std::vector<int32_t> each(experts);
    for (int i = 0; i < experts; ++i) each[i] = mean / 2 + static_cast<int32_t>(RandomKey{2}.bits(i) % mean);
    const int64_t slots = std::reduce(each.begin(), each.end());
    auto* counts = reinterpret_cast<int32_t*>(part(kParts) - kMiB);
    stream_->copy(reinterpret_cast<std::byte*>(counts), reinterpret_cast<std::byte*>(each.data()), 4 * experts);
    stream_->synchronize();

    table_ += fmt::format("{:<34}", fmt::format("{} experts of {} x {}", experts, rows, cols));
    const bool hopper = path == ops::ExpertPath::kHopper;
    GroupedProducts& kernel = hopper ? static_cast<GroupedProducts&>(kernels_->of<HopperGroupedProducts>())
                                     : kernels_->of<PortableGroupedProducts>();
    const auto results = [&](int i, int j, int k) {
      return std::array{wide(i, slots, rows), wide(j, slots, cols), wide(k, experts * rows, cols)};
    };
    for (const auto& [result, of] : {std::pair(kOutputs, results(2, 0, 1)),
                                     {kInputGradient, results(0, 2, 1)},
                                     {kWeightGradient, results(0, 1, 2)}}) {
      const ExpertProducts products{result, of[1], of[0], of[2], counts};
      multiplies(slots * rows * cols, [&] {
        ops::multiply_padded(*kernels_, kernel, products, Workspace({part(3), kPartBytes}));
      });
    }
    if (hopper && std::min(rows, cols) > 64) {
      const Fp8Cast x = cast(0, kE4m3, slots, cols, counts, experts);
      const Fp8Cast y = cast(1, kE5m2, slots, rows, counts, experts);
      const Fp8Cast w = cast(2, kE4m3, experts * rows, cols);
      const std::array outs = results(2, 2, 2);
      for (const Fp8ExpertProducts& products :
           {Fp8ExpertProducts{kOutputs, x.straight, w.straight, outs[0], rows, cols, counts, 0, experts},
            Fp8ExpertProducts{kInputGradient, y.straight, w.transposed, outs[1], rows, cols, counts, 0, experts},
            Fp8ExpertProducts{kWeightGradient, y.transposed, x.transposed, outs[2], rows, cols, counts, 0, experts}}) {
        multiplies(slots * rows * cols, [&] { kernels_->of<Fp8GroupedProducts>().multiply_experts(products); });
      }
    }
    table_ += "\n";
  }

  double seconds_of(int warm_ups, const std::function<void()>& body) {
    for (int i = 0; i < warm_ups; ++i) body();
    stream_->synchronize();
    return seconds_a_call(backend_, *stream_, 10, body);
  }

  template <class Body>
  void moves(std::string_view name, int64_t bytes, const Body& body) {
    const double seconds = seconds_of(1, body);
    table_ +=
        fmt::format("{:<22}{:8.3f} ms{:8.0f} GB/s\n", name, seconds * 1e3, static_cast<double>(bytes) / seconds / 1e9);
  }

  // The first calls try cuBLASLt's candidates.
  template <class Body>
  void multiplies(int64_t work, const Body& body) {
    table_ += fmt::format("{:8.0f}", 2e-12 * static_cast<double>(work) / seconds_of(32, body));
  }

  Abilities device_ = backend_.device().abilities;
  std::string table_;
};

}  // namespace

std::string measure_products(Backend& backend) { return ProductBench(backend).run(); }

}  // namespace spillway

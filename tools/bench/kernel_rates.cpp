#include "tools/bench/kernel_rates.h"

#include <algorithm>
#include <numeric>

#include "optim/update/optimizer.h"
#include "optim/update/update.h"
#include "runtime/base/error.h"
#include "runtime/base/units.h"
#include "runtime/graph/op.h"
#include "runtime/kernels/attention.h"
#include "runtime/kernels/glu.h"
#include "runtime/kernels/loss.h"
#include "runtime/kernels/norm.h"
#include "runtime/kernels/rope.h"
#include "runtime/kernels/sums.h"
#include "runtime/ops/attention_path.h"
#include "runtime/ops/weight_gradient.h"
#include "tools/bench/measuring.h"

namespace spillway {
namespace {

constexpr int64_t kTokens = 16384;  // Every operand is then several times the cache.
constexpr int64_t kHidden = 4096;
constexpr int64_t kIntermediate = 11008;
constexpr int64_t kVocabulary = 32000;
constexpr int64_t kArenaBytes = 7 * kGiB;

class KernelBench : Bench {
 public:
  explicit KernelBench(Backend& backend) : Bench(backend, kArenaBytes) {}

  std::string run() {
    const Matrix gate_up = random(kTokens, 2 * kIntermediate);
    const Matrix gated = random(kTokens, kIntermediate);
    const Matrix wide = random(kTokens, kVocabulary);
    measure("device copy", 2 * gate_up.bytes(), [&] { stream_->copy(wide.data, gate_up.data, gate_up.bytes()); });
    measure("gating", 3 * gated.bytes(), [&] { kernels_->of<GluKernels>().glu({}, gate_up, gated); });
    const Matrix gate_up_gradient{wide.data, wide.type, kTokens, gate_up.cols};
    measure("gating backward", 5 * gated.bytes(),
            [&] { kernels_->of<GluKernels>().glu_backward({}, gate_up, gated, gate_up_gradient, {}); });
    measure("accumulate", 3 * gate_up.bytes(),
            [&] { kernels_->of<SumKernels>().accumulate(gate_up, gate_up_gradient, {1}, 0); });
    auto* sums = free_.take(DType::kFp32, 1, 4096).row<double>(0);
    measure("gradient norm", gate_up.bytes(), [&] {
      kernels_->of<SumKernels>().power_sum(gate_up, 2, {sums + 1, 1056}, sums);
    });

    std::vector<int32_t> counting(kTokens);
    std::iota(counting.begin(), counting.end(), 0);
    const int32_t* indices = upload(std::as_bytes(std::span(counting))).row<int32_t>(0);
    auto* losses = free_.take(DType::kFp32, 1, kTokens).row<float>(0);
    measure("cross-entropy", 2 * wide.bytes(), [&] {
      kernels_->of<LossKernels>().cross_entropy({wide, indices}, {}, losses);
    });
    const Rotary rotary{std::vector<float>(64, 0.01F)};
    const Matrix heads = gate_up.columns(0, 2 * kHidden);
    measure("rope", 4 * kTokens * heads.cols,
            [&] { kernels_->of<RopeKernels>().rotate(heads, rotary, {.positions = indices, .head_size = 128}); });
    measure_norms();
    measure_update("AdamW", {DType::kBf16, DType::kBf16}, gated);
    measure_update("AdamW, int8 moments", {DType::kBf16, DType::kBf16, false, Moments::kInt8}, gated);
    measure_attention();
    return table_;
  }

 private:
  void measure_norms() {
    const Norm norm{random(kTokens, kHidden), random(1, kHidden), 1e-5F};
    const NormGradients gradients{random(kTokens, kHidden), random(kTokens, kHidden), random(kTokens, kHidden),
                                  free_.take(DType::kFp32, ops::partial_rows(kTokens, kHidden), kHidden)};
    measure("norm", 2 * norm.x.bytes(), [&] { kernels_->of<NormKernels>().rms_norm(norm, gradients.of_output, {}); });
    measure("norm backward", 4 * norm.x.bytes(),
            [&] { kernels_->of<NormKernels>().rms_norm_backward(norm, gradients); });
  }

  void measure_update(std::string_view name, const StateFormat& format, Matrix gradients) {
    constexpr int64_t kElements = int64_t{1} << 26;
    const StatePlanes planes(format, kElements);
    std::byte* state = free_.take(DType::kBf16, 1, planes.bytes / 2).data;
    const auto plane = [&](int i) {
      return MomentPlane{state + planes.moments[i], reinterpret_cast<uint16_t*>(state + planes.tops[i])};
    };
    const UpdateSpan span{format, random(1, kElements).data, gradients.data, state, plane(0), plane(1), kElements};
    const UpdateCoefficients coefficients = update_coefficients({}, format.moments, 1e-5, 0, 1);
    measure(name, 6 * kElements + 2 * planes.bytes, [&] { update(span, coefficients, stream_->cuda_stream()); });
  }

  // Layers of Qwen3 8B, gpt-oss, Gemma 3 12B, Qwen3.5 9B and Gemma 4 31B. They overwrite the other operands.
  void measure_attention() {
    using enum ops::AttentionPath;
    for (const AttentionShape& shape :
         {AttentionShape{32, 8, 128}, {64, 8, 64}, {64, 8, 64, 128}, {16, 8, 256, 1024}, {16, 4, 256}, {32, 4, 512}}) {
      table_ += fmt::format("attention with {} heads of {} over {}{}\n", shape.heads, shape.head_size, shape.kv_heads,
                            shape.window > 0 ? fmt::format(", window {}", shape.window) : "");
      const auto path = [&](bool deterministic) {
        return ops::choose_attention(device_, deterministic, shape, DType::kBf16).path;
      };
      if (path(false) == kCudnn) measure_attention("cuDNN", kernels_->of<CudnnAttention>(), shape);
      if (path(true) == kHopper) measure_attention("Hopper", kernels_->of<HopperAttention>(), shape);
      measure_attention("portable", kernels_->of<PortableAttention>(), shape);
    }
  }

  // On full rows, and on packed ones whose lengths are like those of chats.
  void measure_attention(std::string_view path, FusedAttention& kernel, const AttentionShape& shape) {
    constexpr int64_t kPiece = 8192;
    const std::vector<int32_t> full = {0, 2048, 4096, 6144, 8192};
    const std::vector<int32_t> packed = {0,    1610, 2040, 2950, 3560, 3920, 4090, 5270,
                                         5790, 6070, 6140, 6900, 7350, 7980, 8192};
    for (const auto& [name, starts] : {std::pair("full", full), {"packed", packed}}) {
      Workspace rest({arena_.get(), 2 * kGiB});
      const auto take = [&](int64_t cols) { return randomise(*stream_, rest.take(DType::kBf16, kPiece, cols)); };
      const AttentionPiece piece{shape,
                                 starts,
                                 upload(std::as_bytes(std::span(starts))).row<int32_t>(0),
                                 2048,
                                 kPiece,
                                 take(shape.qkv_width()),
                                 take(shape.query_width()),
                                 rest.take(DType::kFp32, kPiece, shape.heads),
                                 take(shape.query_width()),
                                 take(shape.qkv_width()),
                                 rest.rest()};
      const double forward = seconds_of([&] { kernel.forward(piece); });
      const double backward = seconds_of([&] { kernel.backward(piece); });
      table_ += fmt::format("  {:<9}{:<6} rows{:8.3f} ms forward{:8.3f} ms backward\n", path, name, forward * 1e3,
                            backward * 1e3);
    }
  }

  Matrix upload(std::span<const std::byte> bytes) {
    const Matrix matrix = free_.take(DType::kBf16, 1, std::ssize(bytes) / 2);
    stream_->copy(matrix.data, bytes.data(), std::ssize(bytes));
    stream_->synchronize();
    return matrix;
  }

  double seconds_of(const std::function<void()>& body) { return seconds_a_call(backend_, *stream_, 20, body); }

  template <class Body>
  void measure(std::string_view name, int64_t bytes, const Body& body) {
    const double seconds = seconds_of(body);
    const double rate = static_cast<double>(bytes) / seconds;
    if (table_.empty()) copy_rate_ = rate;
    table_ += fmt::format("{:<22}{:8.3f} ms{:8.0f} GB/s{:6.0f}% of a copy\n", name, seconds * 1e3, rate / 1e9,
                          100 * rate / copy_rate_);
  }

  Abilities device_ = backend_.device().abilities;
  std::string table_;
  double copy_rate_ = 0;
};

}  // namespace

std::string measure_kernels(Backend& backend) { return KernelBench(backend).run(); }

}  // namespace spillway

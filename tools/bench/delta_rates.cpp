#include "tools/bench/delta_rates.h"

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <memory>
#include <numeric>
#include <string_view>
#include <vector>

#include "runtime/base/units.h"
#include "runtime/kernels/workspace.h"
#include "runtime/ops/delta_pass.h"
#include "tools/bench/measuring.h"

namespace spillway {
namespace {

constexpr DeltaNet kShape{16, 32, 128, 128, 4, 1e-6F};
constexpr int64_t kTokens = 32768;
constexpr int64_t kArenaBytes = 4 * kGiB;
constexpr int kRepeats = 9;

// Drawn from a log-normal distribution with mu 6.2 and sigma 0.9, and cut to between 16 and 2,048.
const std::vector<int32_t> kChats = {851,  486,  1491, 1228, 364, 1473, 231,  407,  288,  220, 1595, 645, 204,
                                     1610, 1581, 2048, 236,  502, 190,  1079, 160,  1290, 349, 522,  519, 484,
                                     404,  597,  1220, 1016, 770, 615,  224,  1328, 581,  564, 499,  351, 576,
                                     678,  148,  45,   659,  833, 98,   380,  162,  243,  724};

enum Stage : uint8_t { kConvolution, kRule, kNorm, kNormBackward, kRuleBackward, kConvolutionBackward, kStages };

// Passes calls on, and notes when each began and ended.
class TimedKernels final : public DeltaKernels {
 public:
  TimedKernels(DeltaKernels& inner, Backend& backend, Stream& stream)
      : inner_(inner), backend_(backend), stream_(stream) {}

  void convolve(const DeltaPiece& piece) override {
    time(backward_ ? kConvolutionBackward : kConvolution, [&] { inner_.convolve(piece); });
  }
  void apply_rule(const DeltaPiece& piece, std::span<std::byte> workspace) override {
    time(kRule, [&] { inner_.apply_rule(piece, workspace); });
  }
  void gated_norm(const GatedNorm& norm, Matrix out) override {
    time(kNorm, [&] { inner_.gated_norm(norm, out); });
  }
  void gated_norm_backward(const GatedNorm& norm, const GatedNormGradients& gradients) override {
    backward_ = true;
    time(kNormBackward, [&] { inner_.gated_norm_backward(norm, gradients); });
  }
  void apply_rule_backward(const DeltaPiece& piece, std::span<std::byte> workspace) override {
    time(kRuleBackward, [&] { inner_.apply_rule_backward(piece, workspace); });
  }
  void convolve_backward(const DeltaPiece& piece) override {
    time(kConvolutionBackward, [&] { inner_.convolve_backward(piece); });
  }

  // Of each stage, and then of all from the first call to now.
  std::array<double, kStages + 1> seconds() {
    const auto end = now();
    end->synchronize();
    std::array<double, kStages + 1> seconds{};
    for (const Call& call : calls_) seconds[call.stage] += call.end->seconds_since(*call.start);
    seconds.back() = end->seconds_since(*calls_.front().start);
    return seconds;
  }

 private:
  struct Call {
    Stage stage;
    std::unique_ptr<Event> start, end;
  };

  std::unique_ptr<Event> now() {
    std::unique_ptr<Event> event = backend_.make_event(true);
    stream_.record(*event);
    return event;
  }

  template <class Body>
  void time(Stage stage, const Body& body) {
    calls_.push_back({stage, now(), nullptr});
    body();
    calls_.back().end = now();
  }

  DeltaKernels& inner_;
  Backend& backend_;
  Stream& stream_;
  std::vector<Call> calls_;
  bool backward_ = false;
};

class DeltaBench : Bench {
 public:
  explicit DeltaBench(Backend& backend) : Bench(backend, kArenaBytes) {
    const auto columns = [](Matrix projected) {
      const int64_t z = kShape.qkv_width();
      const int64_t gates = z + kShape.value_width();
      return std::array{projected.columns(0, z), projected.columns(z, gates - z),
                        projected.columns(gates, projected.cols - gates)};
    };
    const int64_t width = kShape.qkv_width() + kShape.value_width() + 2 * int64_t{kShape.value_heads};
    const auto [qkv, z, gates] = columns(random(kTokens, width));
    const auto [of_qkv, of_z, of_gates] = columns(free_.take(DType::kBf16, kTokens, width));
    const auto weights = [&] {
      return DeltaWeights{random(kShape.qkv_width(), kShape.convolution_width), random(1, kShape.value_heads),
                          random(1, kShape.value_heads, -3)};
    };
    operands_ = {
        {}, qkv, gates, weights(), random(kTokens, z.cols), free_.take(DType::kFp32, kTokens, pass_.state_columns())};
    norm_ = {operands_.out, z, random(1, kShape.value_size), kShape.norm_epsilon};
    result_ = random(kTokens, z.cols);
    const DeltaWeights sinks = weights();
    gradients_ = {random(kTokens, z.cols),
                  of_qkv,
                  of_z,
                  of_gates,
                  {sinks.convolution},
                  {sinks.log_rates},
                  {sinks.step_biases},
                  {random(1, kShape.value_size)}};
  }

  std::string measure(std::string_view name, const std::vector<int32_t>& lengths) {
    std::vector<int32_t> starts(lengths.size() + 1);
    std::partial_sum(lengths.begin(), lengths.end(), starts.begin() + 1);
    operands_.row_starts = starts;
    std::array<std::array<double, kStages + 1>, kRepeats> runs{};
    for (auto& run : runs) {
      TimedKernels timed(pass_.kernels_in(*kernels_), backend_, *stream_);
      pass_.forward(timed, operands_, free_.rest());
      timed.gated_norm(norm_, result_);
      pass_.backward(*kernels_, timed, operands_, norm_, gradients_, free_.rest());
      run = timed.seconds();
    }
    std::ranges::sort(runs, {}, [](const auto& run) { return run.back(); });
    std::string line = fmt::format("{:<16}", name);
    for (const double seconds : runs[kRepeats / 2]) line += fmt::format("{:12.3f}", seconds * 1e3);
    return line + "\n";
  }

 private:
  ops::DeltaPass pass_{kShape, DType::kBf16, true};
  ops::DeltaOperands operands_;
  GatedNorm norm_;
  Matrix result_;
  ops::DeltaGradients gradients_;
};

}  // namespace

std::string measure_delta_net(Backend& backend) {
  DeltaBench bench(backend);
  std::string table = fmt::format("{:<16}{:>36}{:>36}\n{:<16}", "Milliseconds", "forward", "backward", "Rows");
  for (const char* stage : {"convolution", "rule", "norm", "norm", "rule", "convolution", "all"}) {
    table += fmt::format("{:>12}", stage);
  }
  table += "\n" + bench.measure("8 of 4,096", std::vector<int32_t>(8, kTokens / 8));
  table += bench.measure("packed chats", kChats);
  return table + bench.measure("1 of 32,768", {kTokens});
}

}  // namespace spillway

#include <array>
#include <cmath>

#include "runtime/cpu/rows.h"
#include "runtime/kernels/rope.h"

namespace spillway {
namespace {

class CpuRopeKernels final : public RopeKernels {
 public:
  void rotate(Matrix heads, const Rotary& rotary, const Rotation& rotation) override {
    const int64_t pairs = std::ssize(rotary.frequencies);
    for_each_row(heads, [&]<class T>(T, int64_t token) {
      const bool is_long =
          !rotary.long_frequencies.empty() && length_of_row_with(token, rotation.rows) > rotary.trained_positions;
      const int32_t position = rotation.positions[token];
      std::array<float, kMostRopePairs> cosines{};
      std::array<float, kMostRopePairs> sines{};
      for (int64_t i = 0; i < pairs; ++i) {
        const float angle = static_cast<float>(position) * (is_long ? rotary.long_frequencies : rotary.frequencies)[i];
        cosines[i] = std::cos(angle) * rotary.scale;
        sines[i] = std::sin(angle) * (rotation.inverse ? -rotary.scale : rotary.scale);
      }
      const float of_queries = query_factor(rotary.query_growth, position, rotary.trained_positions);
      for (int64_t index = 0; index < heads.cols / rotation.head_size; ++index) {
        T* head = heads.row<T>(token) + index * rotation.head_size;
        const float factor = index < rotation.query_heads ? of_queries : 1;
        for (int64_t i = 0; i < pairs; ++i) {
          const float x = widen(head[i]) * factor;
          const float y = widen(head[i + pairs]) * factor;
          head[i] = narrow<T>(x * cosines[i] - y * sines[i]);
          head[i + pairs] = narrow<T>(y * cosines[i] + x * sines[i]);
        }
      }
    });
  }
};

}  // namespace

std::unique_ptr<RopeKernels> RopeKernels::on_cpu() { return std::make_unique<CpuRopeKernels>(); }

}  // namespace spillway

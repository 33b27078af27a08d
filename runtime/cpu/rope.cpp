#include <array>
#include <cmath>

#include "runtime/cpu/rows.h"
#include "runtime/kernels/rope.h"

namespace spillway {
namespace {

class CpuRopeKernels final : public RopeKernels {
 public:
  void rotate(Matrix heads, const Rotation& rotation) override {
    const int64_t pairs = std::ssize(rotation.frequencies);
    for_each_row(heads, [&]<class T>(T, int64_t row) {
      std::array<float, kMostRopePairs> cosines{};
      std::array<float, kMostRopePairs> sines{};
      for (int64_t i = 0; i < pairs; ++i) {
        const float angle = static_cast<float>(rotation.positions[row]) * rotation.frequencies[i];
        cosines[i] = std::cos(angle) * rotation.scale;
        sines[i] = std::sin(angle) * (rotation.inverse ? -rotation.scale : rotation.scale);
      }
      for (T* head = heads.row<T>(row); head < heads.row<T>(row) + heads.cols; head += 2 * pairs) {
        for (int64_t i = 0; i < pairs; ++i) {
          const float x = widen(head[i]);
          const float y = widen(head[i + pairs]);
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

#include <array>
#include <cmath>

#include "runtime/cpu/rows.h"
#include "runtime/kernels/rope.h"

namespace spillway {
namespace {

void turns_at(int32_t position, const std::vector<float>& frequencies, float scale, float* turns) {
  for (size_t i = 0; i < frequencies.size(); ++i) {
    const float angle = static_cast<float>(position) * frequencies[i];
    turns[i] = std::cos(angle) * scale;
    turns[frequencies.size() + i] = std::sin(angle) * scale;
  }
}

class CpuRopeKernels final : public RopeKernels {
 public:
  void rotate(Matrix heads, const Rotary& rotary, const Rotation& rotation) override {
    const int64_t pairs = std::ssize(rotary.frequencies);
    for_each_row(heads, [&]<class T>(T, int64_t token) {
      const bool is_long =
          !rotary.long_frequencies.empty() && length_of_row_with(token, rotation.rows) > rotary.trained_positions;
      const int32_t position = rotation.positions[token];
      std::array<float, size_t{2} * kMostRopePairs> turns{};
      turns_at(position, is_long ? rotary.long_frequencies : rotary.frequencies, rotary.scale, turns.data());
      const float of_queries = query_factor(rotary.query_growth, position, rotary.trained_positions);
      for (int64_t index = 0; index < heads.cols / rotation.head_size; ++index) {
        T* head = heads.row<T>(token) + index * rotation.head_size;
        const float factor = index < rotation.query_heads ? of_queries : 1;
        for (int64_t i = 0; i < pairs; ++i) {
          const float x = widen(head[i]) * factor;
          const float y = widen(head[i + pairs]) * factor;
          const float sine = rotation.inverse ? -turns[pairs + i] : turns[pairs + i];
          head[i] = narrow<T>(x * turns[i] - y * sine);
          head[i + pairs] = narrow<T>(y * turns[i] + x * sine);
        }
      }
    });
  }

  void tabulate(const Rotary& rotary, const int32_t* positions, Matrix turns) override {
    for_each_row(turns, [&](auto, int64_t token) {
      turns_at(positions[token], rotary.frequencies, rotary.scale, turns.row<float>(token));
    });
  }
};

}  // namespace

std::unique_ptr<RopeKernels> RopeKernels::on_cpu() { return std::make_unique<CpuRopeKernels>(); }

}  // namespace spillway

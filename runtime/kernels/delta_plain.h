#pragma once

// The plain kernels of Gated DeltaNet, written once. A backend adds a Runner, whose items(type, count, work) calls
// work.run<T>(item) on a thread each, and whose teams(type, count, work) calls work.run<T, Team>(team) on a team each.

#include "runtime/kernels/delta_plain_rule.h"
#include "runtime/kernels/workspace.h"

namespace spillway::delta {

SPILLWAY_INLINE float sigmoid(float x) { return 1 / (1 + expf(-x)); }
SPILLWAY_INLINE float silu(float x) { return x * sigmoid(x); }
SPILLWAY_INLINE float silu_slope(float x) { return sigmoid(x) * (1 + x * (1 - sigmoid(x))); }

// One of the places that the chunks have for a token.
struct Place {
  SPILLWAY_INLINE Place(const DeltaChunk& chunk, int offset)
      : token(chunk.first + offset), before(chunk.before + offset), after(chunk.length - 1 - offset + chunk.after) {}
  SPILLWAY_INLINE Place(const DeltaCut& cut, int64_t index)
      : Place(cut.chunks[index / kDeltaChunk], static_cast<int>(index % kDeltaChunk)) {}

  SPILLWAY_INLINE bool empty() const { return after < 0; }

  int token, before, after;
};

// An item is a place and a head of queries, keys or values. Backward, it takes the gradient to before the SiLU.
template <bool kBackward>
struct ConvolutionWork {
  constexpr int heads() const { return 2 * piece.shape.key_heads + piece.shape.value_heads; }
  int64_t items() const { return int64_t{piece.cut.chunk_count} * kDeltaChunk * heads(); }

  template <class T>
  SPILLWAY_INLINE float convolved(const Place& place, int64_t channel) const {
    const int width = piece.shape.convolution_width;
    float sum = 0;
    for (int back = 0; back < width && back <= place.before; ++back) {
      sum += widen(piece.weights.convolution.row<T>(channel)[width - 1 - back]) *
             widen(piece.qkv.row<T>(place.token - back)[channel]);
    }
    return sum;
  }

  template <class T>
  SPILLWAY_INLINE void run(int64_t item) const {
    const DeltaNet& shape = piece.shape;
    const Place place(piece.cut, item / heads());
    if (place.empty()) return;
    const int64_t head = item % heads();
    const int64_t value_head = head - 2 * shape.key_heads;
    const int64_t first =
        value_head < 0 ? head * shape.key_size : 2 * shape.key_width() + value_head * shape.value_size;
    const int64_t end = first + (value_head < 0 ? shape.key_size : shape.value_size);
    T* mixed = piece.mixed.row<T>(place.token);
    float scale = 1;
    float projection = 0;
    if (value_head < 0) {
      float squares = kDeltaLengthEpsilon;
      for (int64_t i = first; i < end; ++i) {
        const float active = silu(convolved<T>(place, i));
        squares += active * active;
        if (kBackward) projection += active * widen(mixed[i]);
      }
      projection /= squares;
      scale = 1 / sqrtf(head < shape.key_heads ? squares * static_cast<float>(shape.key_size) : squares);
    }
    for (int64_t i = first; i < end; ++i) {
      const float x = convolved<T>(place, i);
      mixed[i] = narrow<T>(scale * (kBackward ? (widen(mixed[i]) - silu(x) * projection) * silu_slope(x) : silu(x)));
    }
  }

  DeltaPiece piece;
};

// An item is a row of the partial sums and a channel.
struct ConvolutionGradientWork {
  int64_t items() const { return piece.partials.convolution.rows * piece.qkv.cols; }

  template <class T>
  SPILLWAY_INLINE void run(int64_t item) const {
    const int width = piece.shape.convolution_width;
    const int64_t lane = item / piece.qkv.cols;
    const int64_t channel = item % piece.qkv.cols;
    const T* weights = piece.weights.convolution.row<T>(channel);
    float* sums = piece.partials.convolution.row<float>(lane) + channel * width;
    const auto gradient = [&](int token) { return widen(piece.mixed.row<T>(token)[channel]); };
    for (int64_t chunk = lane; chunk < piece.cut.chunk_count; chunk += piece.partials.convolution.rows) {
      for (int offset = 0; offset < piece.cut.chunks[chunk].length; ++offset) {
        const Place place(piece.cut.chunks[chunk], offset);
        float sum = 0;
        for (int distance = 0; distance < width; ++distance) {
          const int tap = width - 1 - distance;
          if (distance <= place.after) sum += widen(weights[tap]) * gradient(place.token + distance);
          if (distance <= place.before) {
            sums[tap] += gradient(place.token) * widen(piece.qkv.row<T>(place.token - distance)[channel]);
          }
        }
        piece.qkv_gradient.row<T>(place.token)[channel] = narrow<T>(sum);
      }
    }
  }

  DeltaPiece piece;
};

// The heads of all tokens, counted through.
struct NormRuns {
  constexpr int64_t width() const { return norm.weight.cols; }
  constexpr int64_t count() const { return norm.x.rows * (norm.x.cols / width()); }

  template <class T>
  SPILLWAY_INLINE T* of(const Matrix& matrix, int64_t run) const {
    const int64_t heads = norm.x.cols / width();
    return matrix.row<T>(run / heads) + run % heads * width();
  }

  template <class T>
  SPILLWAY_INLINE float inverse_rms(const T* x) const {
    float squares = 0;
    for (int64_t i = 0; i < width(); ++i) squares += widen(x[i]) * widen(x[i]);
    return 1 / sqrtf(squares / static_cast<float>(width()) + norm.epsilon);
  }

  GatedNorm norm;
};

struct NormWork {
  int64_t items() const { return runs.count(); }

  template <class T>
  SPILLWAY_INLINE void run(int64_t item) const {
    const T* x = runs.of<T>(runs.norm.x, item);
    const T* gate = runs.of<T>(runs.norm.gate, item);
    T* y = runs.of<T>(out, item);
    const float scale = runs.inverse_rms(x);
    for (int64_t i = 0; i < runs.width(); ++i) {
      y[i] = narrow<T>(widen(x[i]) * scale * widen(runs.norm.weight.row<T>(0)[i]) * silu(widen(gate[i])));
    }
  }

  NormRuns runs;
  Matrix out;
};

// An item is a row of the partial sums.
struct NormGradientWork {
  int64_t items() const { return gradients.partials.rows; }

  template <class T>
  SPILLWAY_INLINE void run(int64_t item) const {
    const T* weight = runs.norm.weight.row<T>(0);
    auto* sums = gradients.partials.row<float>(item);
    for (int64_t i = 0; i < runs.width(); ++i) sums[i] = 0;
    for (int64_t run = item; run < runs.count(); run += gradients.partials.rows) {
      const T* x = runs.of<T>(runs.norm.x, run);
      const T* gate = runs.of<T>(runs.norm.gate, run);
      const T* dy = runs.of<T>(gradients.of_output, run);
      T* dx = runs.of<T>(gradients.of_x, run);
      T* d_gate = runs.of<T>(gradients.of_gate, run);
      const float scale = runs.inverse_rms(x);
      float along = 0;
      for (int64_t i = 0; i < runs.width(); ++i) {
        along += widen(dy[i]) * silu(widen(gate[i])) * widen(weight[i]) * widen(x[i]) * scale;
      }
      along /= static_cast<float>(runs.width());
      for (int64_t i = 0; i < runs.width(); ++i) {
        const float normed = widen(x[i]) * scale;
        const float ungated = widen(dy[i]) * silu(widen(gate[i]));
        sums[i] += ungated * normed;
        dx[i] = narrow<T>((ungated * widen(weight[i]) - normed * along) * scale);
        d_gate[i] = narrow<T>(widen(dy[i]) * normed * widen(weight[i]) * silu_slope(widen(gate[i])));
      }
    }
  }

  NormRuns runs;
  GatedNormGradients gradients;
};

template <class Runner>
class PlainKernels final : public PlainDeltaKernels {
 public:
  explicit PlainKernels(Runner runner) : runner_(runner) {}

  void convolve(const DeltaPiece& piece) override { run(piece.qkv.type, ConvolutionWork<false>{piece}); }
  void apply_rule(const DeltaPiece& piece, std::span<std::byte> workspace) override {
    run_rule<false>(piece, workspace);
  }
  void gated_norm(const GatedNorm& norm, Matrix out) override { run(out.type, NormWork{{norm}, out}); }

  void gated_norm_backward(const GatedNorm& norm, const GatedNormGradients& gradients) override {
    run(norm.x.type, NormGradientWork{{norm}, gradients});
  }
  void apply_rule_backward(const DeltaPiece& piece, std::span<std::byte> workspace) override {
    run_rule<true>(piece, workspace);
  }
  void convolve_backward(const DeltaPiece& piece) override {
    run(piece.qkv.type, ConvolutionWork<true>{piece});
    run(piece.qkv.type, ConvolutionGradientWork{piece});
  }

 private:
  template <class Work>
  void run(DType type, const Work& work) {
    runner_.items(type, work.items(), work);
  }

  template <bool kBackward>
  void run_rule(const DeltaPiece& piece, std::span<std::byte> bytes) {
    const PlainRoom room(piece.shape, piece.qkv.rows, kBackward);
    Workspace workspace(bytes);
    const Matrix own = workspace.take(DType::kFp32, room.teams, room.floats_a_team);
    const Matrix starts = workspace.take(DType::kFp32, room.slots, piece.shape.state_elements());
    runner_.teams(piece.qkv.type, room.teams, RuleWork<kBackward>{piece, own, starts});
  }

  Runner runner_;
};

}  // namespace spillway::delta

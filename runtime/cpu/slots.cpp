#include <algorithm>

#include "runtime/cpu/rows.h"
#include "runtime/cpu/sigmoid.h"
#include "runtime/kernels/glu.h"
#include "runtime/kernels/slots.h"

namespace spillway {
namespace {

class CpuSlotKernels final : public SlotKernels {
 public:
  void dispatch(Matrix x, const Slots& slots, Matrix sorted) override {
    for_each_row(x.type, x.rows * slots.top_k, x.cols, [&]<class T>(T, int64_t slot) {
      std::copy_n(x.row<T>(slot / slots.top_k), x.cols, sorted.row<T>(slots.places[slot]));
    });
  }

  void combine(Matrix sorted, const Slots& slots, Matrix addend, Matrix out) override {
    for_each_row(out, [&]<class T>(T, int64_t token) {
      for (int64_t i = 0; i < out.cols; ++i) {
        float sum = 0;
        for (int64_t slot = token * slots.top_k; slot < (token + 1) * slots.top_k; ++slot) {
          sum += (slots.weights ? slots.weights[slot] : 1) * widen(sorted.row<T>(slots.places[slot])[i]);
        }
        out.row<T>(token)[i] = narrow<T>(addend ? sum + widen(addend.row<T>(token)[i]) : sum);
      }
    });
  }

  void combine_backward(Matrix sorted, const Slots& slots, Matrix out_gradient, float* weight_gradients) override {
    for_each_row(sorted.type, out_gradient.rows * slots.top_k, sorted.cols, [&]<class T>(T, int64_t slot) {
      const T* gradient = out_gradient.row<T>(slot / slots.top_k);
      T* row = sorted.row<T>(slots.places[slot]);
      const float weight = slots.weights ? slots.weights[slot] : 1;
      double along = 0;
      for (int64_t i = 0; i < sorted.cols; ++i) {
        along += widen(row[i]) * widen(gradient[i]);
        row[i] = narrow<T>(weight * widen(gradient[i]));
      }
      if (weight_gradients != nullptr) weight_gradients[slot] = static_cast<float>(along);
    });
  }

  void weighted_glu(const Gating& gating, Matrix gate_up, const Slots& slots, Matrix out) override {
    for_each_row(out, [&]<class T>(T, int64_t slot) {
      const T* in = gate_up.row<T>(slots.places[slot]);
      for (int64_t i = 0; i < out.cols; ++i) {
        const float value = gated(gating, widen(in[i]), widen(in[out.cols + i]), exact_sigmoid).value;
        out.row<T>(slots.places[slot])[i] = narrow<T>(value * slots.weights[slot]);
      }
    });
  }

  void weighted_glu_backward(const Gating& gating, Matrix gate_up, const Slots& slots, Matrix out_gradient,
                             float* weight_gradients, bool remake) override {
    const int64_t width = out_gradient.cols;
    for_each_row(out_gradient, [&]<class T>(T, int64_t slot) {
      T* in = gate_up.row<T>(slots.places[slot]);
      T* gradients = out_gradient.row<T>(slots.places[slot]);
      const float weight = slots.weights[slot];
      double along = 0;
      for (int64_t i = 0; i < width; ++i) {
        const Gated result = gated(gating, widen(in[i]), widen(in[width + i]), exact_sigmoid);
        const float gradient = widen(gradients[i]);
        along += gradient * result.value;
        in[i] = narrow<T>(gradient * weight * result.by_gate);
        in[width + i] = narrow<T>(gradient * weight * result.by_up);
        if (remake) gradients[i] = narrow<T>(result.value * weight);
      }
      weight_gradients[slot] = static_cast<float>(along);
    });
  }
};

}  // namespace

std::unique_ptr<SlotKernels> SlotKernels::on_cpu() { return std::make_unique<CpuSlotKernels>(); }

}  // namespace spillway

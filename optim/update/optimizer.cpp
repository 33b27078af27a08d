#include "optim/update/optimizer.h"

#include <algorithm>
#include <numbers>

namespace spillway {

double LearningRate::after(int64_t updates) const {
  if (updates < warmup) return peak * static_cast<double>(updates + 1) / static_cast<double>(warmup);
  const double done =
      std::min(1.0, static_cast<double>(updates - warmup) / static_cast<double>(std::max<int64_t>(total - warmup, 1)));
  if (shape == LearningRateShape::kLinear) return peak * (1 - done);
  return shape == LearningRateShape::kCosine ? peak * (1 + std::cos(std::numbers::pi * done)) / 2 : peak;
}

UpdateCoefficients update_coefficients(const OptimizerOptions& options, Moments moments, double rate, int64_t updates,
                                       double gradient_factor) {
  if (moments == Moments::kNone) {
    return {static_cast<float>(gradient_factor), static_cast<float>(rate), static_cast<float>(options.weight_decay)};
  }
  const auto step = static_cast<double>(updates + 1);
  return {.gradient_factor = static_cast<float>(gradient_factor),
          .step_size = static_cast<float>(rate / (1 - std::pow(options.beta1, step))),
          .decay = static_cast<float>(rate * options.weight_decay),
          .one_minus_beta1 = static_cast<float>(1 - options.beta1),
          .beta2 = static_cast<float>(options.beta2),
          .one_minus_beta2 = static_cast<float>(1 - options.beta2),
          .root_correction = static_cast<float>(1 / std::sqrt(1 - std::pow(options.beta2, step))),
          .epsilon = static_cast<float>(options.epsilon)};
}

double clip_factor(double norm, double most) { return most > 0 ? std::min(1.0, most / (norm + 1e-6)) : 1; }

void LossScale::on_finite() {
  skips_at_least = 0;
  if (!dynamic || ++good_steps < kStepsToGrow) return;
  scale *= 2;
  good_steps = 0;
}

void LossScale::on_overflow() {
  good_steps = 0;
  if (dynamic && scale > 1) {
    scale = std::max(1.0, scale / 2);
  } else {
    ++skips_at_least;
  }
}

}  // namespace spillway

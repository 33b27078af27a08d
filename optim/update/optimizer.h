#pragma once

#include <cstdint>

#include "optim/update/update_rule.h"

namespace spillway {

enum class LearningRateShape : uint8_t { kConstant, kLinear, kCosine };

struct LearningRate {
  double peak = 1e-5;
  LearningRateShape shape = LearningRateShape::kConstant;
  int64_t warmup = 0;  // Updates over which it rises in a line, the last of them at the peak.
  int64_t total = 1;   // Linear and cosine rates would reach 0 just after this many updates.

  double after(int64_t updates) const;
};

// As in PyTorch. Which of AdamW and SGD runs follows from the state format: SGD is the one without moments.
struct OptimizerOptions {
  LearningRate learning_rate;
  double beta1 = 0.9;
  double beta2 = 0.999;
  double epsilon = 1e-8;
  double weight_decay = 0;  // Vectors (biases and norm weights) never decay.
};

// For the update that follows `updates` earlier ones that the moments have seen.
UpdateCoefficients update_coefficients(const OptimizerOptions& options, Moments moments, double rate, int64_t updates,
                                       double gradient_factor);

// What torch.nn.utils.clip_grad_norm_ multiplies by. A `most` of 0 is no clipping.
double clip_factor(double norm, double most);

// fp16's dynamic loss scale. It halves when a gradient overflows, and doubles after a long run without.
struct LossScale {
  static constexpr int kStepsToGrow = 2000;
  static constexpr int kMostSkipsAtLeast = 20;

  double scale = 1;
  bool dynamic = false;
  int good_steps = 0;
  int skips_at_least = 0;  // In a row, with the scale as low as it goes.

  void on_finite();
  void on_overflow();
  bool hopeless() const { return skips_at_least >= kMostSkipsAtLeast; }
};

}  // namespace spillway

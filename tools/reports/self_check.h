#pragma once

// `spillway doctor --check`: tiny models that take the kernels of real ones, trained on two backends.

#include <span>
#include <string>
#include <vector>

#include "chunks/state/state_dict.h"
#include "optim/session/settings.h"

namespace spillway {

struct TinyModel {
  std::string name;
  std::string config;      // The keys of its config.json that it does not share with the others.
  bool offloaded = false;  // And recomputed.
  int lora_rank = 0;
};

std::span<const TinyModel> tiny_models();

// Of a step on full and on packed rows, from weights that bf16 holds exactly.
struct TinyResult {
  StateDict gradients;
  std::vector<float> log_probabilities;
  double loss_drop = 0;  // By one update.
};

TinyResult train_tiny(const TinyModel& model, DeviceKind device, DType precision);

// A relative error.
struct Finding {
  std::string what;
  double error = 0;
  double limit = 1;

  bool is_right() const { return error <= limit; }
};

// The error that is largest for its limit. Limits are a few times the errors of `rounded`, a result that is known to be
// right at the precision of `tested`.
Finding compare(const TinyResult& tested, const TinyResult& exact, const TinyResult& rounded);

}  // namespace spillway

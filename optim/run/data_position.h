#pragma once

#include <cmath>
#include <cstdint>

#include "optim/session/settings.h"

namespace spillway {

// Where the next step's sequences start. A step never mixes epochs.
struct DataPosition {
  int64_t epoch = 0;
  int64_t sequence = 0;

  void advance(int64_t batch, int64_t sequences) {
    sequence += batch;
    if (sequence >= sequences) *this = {epoch + 1, 0};
  }
};

// The length of a run over so many sequences that has taken `done` steps to reach `position`.
inline int64_t total_steps(const Settings& options, int64_t sequences, int64_t done, DataPosition position) {
  if (options.steps && !options.epochs) return *options.steps;
  const auto steps_for = [&](int64_t count) { return ceil_div<int64_t>(count, *options.batch); };
  const double epochs = options.epochs.value_or(1);
  const auto whole = static_cast<int64_t>(epochs);
  const double part = (epochs - static_cast<double>(whole)) * static_cast<double>(steps_for(sequences));
  const int64_t left = steps_for(sequences - position.sequence) + (whole - position.epoch - 1) * steps_for(sequences) +
                       static_cast<int64_t>(std::ceil(part * (1 - 1e-9)));
  return std::min(options.steps.value_or(INT64_MAX), done + left);
}

}  // namespace spillway

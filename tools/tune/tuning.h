#pragma once

#include "optim/data/dataset.h"
#include "optim/session/blueprint.h"
#include "tools/tune/sweep.h"

namespace spillway {

// Static settings beside the automatic policy, for one blueprint.
struct Tuning {
  Sweep sweep;
  Candidate automatic;
  std::string model;
  std::string machine;
  Budget budget;
  int64_t tokens = 0;               // A step.
  std::vector<Candidate> by_shard;  // The best setting along --shard-param-frac, unless that is held or has no effect.
  bool sharded = false;             // Over ranks, so that its two ends are ZeRO-2 and ZeRO-3.

  // By the measured time where there is one.
  double tokens_a_second(const Candidate& candidate) const {
    return static_cast<double>(tokens) / candidate.measured_seconds.value_or(candidate.predicted_seconds);
  }
};

// In the simulator alone. Refuses if not even the automatic policy finds a placement that fits. Of the
// ranks of a run, only the first sweeps.
Tuning tune(const Blueprint& blueprint);

// Times the automatic placement and the best `count` settings, one session at a time, and ranks those again. Where
// weights are sharded it also times the least, the middle and the most of `by_shard` that fit. All ranks call it.
void measure_best(Blueprint& blueprint, const Dataset& data, Tuning& tuning, int count);

// The best `rows` settings as a table, with the flags to use.
std::string tuning_text(const Tuning& tuning, int rows);
std::string tuning_json(const Tuning& tuning);

// Speed against device memory and against host memory, and time and memory along --shard-param-frac, as an SVG
// picture that needs no other file.
std::string tuning_plot(const Tuning& tuning);

}  // namespace spillway

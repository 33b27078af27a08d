#pragma once

#include <string>
#include <utility>
#include <vector>

#include "optim/session/session.h"

namespace spillway {

// Further figures of a step or an evaluation, by their names in metrics.jsonl.
using NamedFigures = std::vector<std::pair<std::string, double>>;

// Sums over some sequences, which `count` turns into means.
struct Measure {
  double loss = 0;
  int64_t count = 0;
  int64_t targets = 0;
  NamedFigures figures;

  double mean_loss() const { return loss / static_cast<double>(count); }
  void add(const Measure& more);
};

// What a run minimises, in terms of a session's passes.
class Objective {
 public:
  struct Step {
    StepResult result;
    NamedFigures figures;
  };

  virtual ~Objective() = default;
  virtual Step step(Session& session, std::span<const Sequence> sequences) const = 0;
  virtual Measure measure(Session& session, std::span<const Sequence> sequences) const = 0;
};

// The mean over the targets.
class CrossEntropy final : public Objective {
 public:
  Step step(Session& session, std::span<const Sequence> sequences) const override { return {session.step(sequences)}; }
  Measure measure(Session& session, std::span<const Sequence> sequences) const override;
};

}  // namespace spillway

#pragma once

#include "optim/run/objective.h"
#include "optim/run/reference.h"

namespace spillway {

// Direct preference optimization, as a mean over pairs. Each sequence is a chosen row and a rejected one.
class Preferences final : public Objective {
 public:
  // The reference must outlive it, and cover every pair that it is given.
  Preferences(const Reference& reference, double beta) : reference_(reference), beta_(beta) {}

  Step step(Session& session, std::span<const Sequence> pairs) const override;
  Measure measure(Session& session, std::span<const Sequence> pairs) const override;

 private:
  // Two for each pair: beta times how much likelier each row has become.
  std::vector<double> rewards(Session& session, std::span<const Sequence> pairs) const;

  const Reference& reference_;
  double beta_;
};

}  // namespace spillway

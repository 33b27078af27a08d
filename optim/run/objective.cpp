#include "optim/run/objective.h"

namespace spillway {

void Measure::add(const Measure& more) {
  loss += more.loss;
  count += more.count;
  targets += more.targets;
  figures.resize(more.figures.size());
  for (size_t i = 0; i < figures.size(); ++i)
    figures[i] = {more.figures[i].first, figures[i].second + more.figures[i].second};
}

Measure CrossEntropy::measure(Session& session, std::span<const Sequence> sequences) const {
  const PassResult pass = session.forward(sequences);
  return {pass.loss, pass.counts.targets, pass.counts.targets};
}

}  // namespace spillway

#pragma once

#include <vector>

#include "placement/lower/dependencies.h"

namespace spillway {

struct Simulation {
  std::vector<int> order;  // The work, by its start.
  std::vector<Span> spans;
  double seconds = 0;
};

// Runs a section on a model of the machine, in which the two directions of the link and the CPU's update slow each
// other. This also decides the order of the copies: a free link takes the most urgent one that is ready. The
// update runs at `host_speed` times its rate.
Simulation simulate(const WorkGraph& graph, const Rates& rates, double host_speed = 1);

}  // namespace spillway

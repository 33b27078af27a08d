#pragma once

#include <vector>

#include "runtime/schedule/program.h"

namespace spillway {

// Nothing in a backward pass reads a weight's gradient. So the tasks that make those are put off until the tensor group
// begins its next sum, which then runs beside them on the layer stream. No bit changes, but their inputs live longer.
void overlap_tensor_sums(std::vector<Task>& backward, const Program& program);

}  // namespace spillway

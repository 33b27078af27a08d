#pragma once

#include <regex>
#include <string>
#include <vector>

#include "placement/cost/machine.h"
#include "runtime/base/units.h"

namespace spillway::test {

// The budgets with which the automatic policy's refusal says that it fits. What it does not name stays as it was.
inline std::vector<Budget> budgets_offered(const std::string& refusal, const Budget& before) {
  const std::regex way(R"(with(?= --)(?: --gpu-memory (\w+))?(?: --host-memory (\w+))?)");
  std::vector<Budget> offered;
  for (std::sregex_iterator found(refusal.begin(), refusal.end(), way), end; found != end; ++found) {
    Budget& budget = offered.emplace_back(before);
    if ((*found)[1].matched) budget.device = parse_bytes(found->str(1));
    if ((*found)[2].matched) budget.host = parse_bytes(found->str(2));
  }
  return offered;
}

}  // namespace spillway::test

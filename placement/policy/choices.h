#pragma once

// What the static and the automatic policy share.

#include <string>
#include <vector>

#include "placement/plan.h"

namespace spillway {

// The micro-batch sizes that are worth trying, smallest first. Each splits the batch as evenly as its count allows.
std::vector<int> micro_batch_choices(const Workload& workload, const FixedChoices& fixed);

constexpr auto kEverything = static_cast<double>(Recompute::kAll);

// The levels that activation_plans takes: from 0 or the one that is fixed, to kEverything or one more for long rows.
double least_recompute(const FixedChoices& fixed);
double most_recompute(const Workload& workload);

// `recompute` starts at 0 (Recompute::kNone); between two levels, the earlier blocks take the higher. At 5, every
// second block does not even keep its output. The first `offload` of the blocks send what they keep to the host.
std::vector<ActivationPlan> activation_plans(const Workload& workload, double recompute, double offload);

// Whether several blocks train one parameter, as with a tied embedding.
bool blocks_share_gradients(const Graph& graph);

std::vector<int> last_first(size_t count);

// An order in which every prefix is spread evenly over the model, so that its copies are spread over the step. The
// first chunk comes last, since nothing can hide its copies.
std::vector<int> spread_order(size_t count);

// Takes items in the given order while that brings their total nearer to `share` of all the sizes in the order, and
// passes over those that are too large. The result is within one item of the share.
std::vector<bool> take_share(std::span<const int64_t> sizes, std::span<const int> order, double share);

// "needs 91.2 GiB of GPU memory, but --gpu-memory allows 79.1 GiB", for each limit that is passed.
std::string describe_excess(const Footprint& footprint, const Budget& budget);

}  // namespace spillway

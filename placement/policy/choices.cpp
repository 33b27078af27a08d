#include "placement/policy/choices.h"

#include <algorithm>
#include <cmath>
#include <numbers>
#include <numeric>
#include <utility>

#include "runtime/base/error.h"
#include "runtime/base/units.h"

namespace spillway {
namespace {

// Slices change the order of sums, so only the rows' length decides on them, and no budget. With this many, the MLP
// needs less memory than the attention, which cannot be sliced.
int64_t slice_tokens_for(const Workload& workload) {
  constexpr int64_t kLongRow = 32768;
  constexpr int64_t kSlices = 8;
  return workload.sequence_length() < kLongRow ? 0
                                               : round_up(ceil_div(workload.sequence_length(), kSlices), kAlignment);
}

}  // namespace

double least_recompute(const FixedChoices& fixed) {
  return static_cast<int>(fixed.recompute.value_or(Recompute::kNone));
}

double most_recompute(const Workload& workload) { return kEverything + (slice_tokens_for(workload) > 0 ? 1 : 0); }

std::vector<int> micro_batch_choices(const Workload& workload, const FixedChoices& fixed) {
  const int batch = workload.batch();
  if (fixed.micro_batch) return {std::min(*fixed.micro_batch, batch)};
  constexpr int64_t kMostTokens = 65536;  // Products gain nothing beyond this.
  std::vector<int> sizes = {1};
  for (int64_t most = 2; sizes.back() < batch && most * workload.sequence_length() <= kMostTokens; most *= 2) {
    const auto size = static_cast<int>(ceil_div<int64_t>(batch, ceil_div<int64_t>(batch, most)));
    if (size > sizes.back()) sizes.push_back(size);
  }
  return sizes;
}

std::vector<ActivationPlan> activation_plans(const Workload& workload, double recompute, double offload) {
  std::vector<ActivationPlan> plans(workload.graph().blocks().size());
  const auto blocks = static_cast<double>(plans.size());
  for (size_t block = 0; block < plans.size(); ++block) {
    const double depth = (static_cast<double>(block) + 0.5) / blocks;
    const double level = std::ceil(recompute - depth);
    plans[block] = {
        static_cast<Recompute>(std::min(level, kEverything)),
        depth<offload, slice_tokens_for(workload), level> kEverything && block % 2 == 1 && block + 2 < plans.size()};
  }
  return plans;
}

bool blocks_share_gradients(const Graph& graph) {
  std::vector<int> block_of(graph.parameters().size(), -1);
  for (const Node& node : graph.nodes()) {
    for (const ValueId id : node.inputs) {
      if (id == kNoValue || graph.value(id).kind != Value::Kind::kWeight || !graph.parameter_of(id).trainable) continue;
      const int earlier = std::exchange(block_of[graph.value(id).index], node.block);
      if (earlier >= 0 && earlier != node.block) return true;
    }
  }
  return false;
}

std::vector<int> last_first(size_t count) {
  std::vector<int> order(count);
  std::iota(order.rbegin(), order.rend(), 0);
  return order;
}

std::vector<int> spread_order(size_t count) {
  std::vector<int> order(count);
  std::iota(order.begin(), order.end(), 0);
  std::ranges::sort(order, std::greater<>(), [](int chunk) { return std::fmod(chunk * std::numbers::phi, 1.0); });
  return order;
}

std::vector<bool> take_share(std::span<const int64_t> sizes, std::span<const int> order, double share) {
  double wanted = 0;
  for (const int item : order) wanted += static_cast<double>(sizes[item]);
  wanted *= share;
  std::vector<bool> taken(sizes.size());
  for (const int item : order) {
    if (static_cast<double>(sizes[item]) / 2 > wanted) continue;
    taken[item] = true;
    wanted -= static_cast<double>(sizes[item]);
  }
  return taken;
}

std::string describe_excess(const Footprint& footprint, const Budget& budget) {
  std::string text;
  const auto compare = [&](int64_t need, int64_t limit, std::string_view memory, std::string_view source) {
    if (need <= limit) return;
    text += fmt::format("{}needs {} ({} bytes) of {}, but {} {}", text.empty() ? "" : ", and ", format_bytes(need),
                        need, memory, source, format_bytes(limit));
  };
  // A budget that is the whole machine is not the user's, and no flag raises it.
  if (budget.device != budget.together) {
    compare(footprint.device, budget.device, "device memory", "the budget (--gpu-memory) is");
  }
  if (budget.host != budget.together)
    compare(footprint.host, budget.host, "host memory", "the budget (--host-memory) is");
  compare(footprint.device + footprint.host, budget.together, "memory in all", "the machine has");
  compare(footprint.disk, budget.disk, "disk", "the room there (--offload-dir, --disk-space) is");
  return text;
}

}  // namespace spillway

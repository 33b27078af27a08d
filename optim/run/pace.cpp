#include "optim/run/pace.h"

#include <fmt/format.h>

#include <algorithm>

#include "runtime/base/units.h"
#include "runtime/ranks/together.h"

namespace spillway {
namespace {

constexpr int kWarmUpSteps = 2;  // They load kernels, and try the products' candidates.
constexpr int kSlowSteps = 3;    // A save or a passing neighbour slows fewer.
constexpr double kMuchLonger = 1.5;
constexpr double kLeastExcessSeconds = 0.2;  // The plan of a tiny model says little.

}  // namespace

PaceWatch::PaceWatch(World& world, double planned_seconds, Causes causes, Notify notify)
    : world_(world),
      planned_seconds_(std::ranges::max(all_gather_value(world, planned_seconds))),
      causes_(std::move(causes)),
      notify_(std::move(notify)) {}

void PaceWatch::after_step(double seconds) {
  if (planned_seconds_ == 0 || ++steps_ <= kWarmUpSteps || slow_steps_ == kSlowSteps) return;
  seconds = std::ranges::max(all_gather_value(world_, seconds));
  const bool is_slow = seconds > std::max(kMuchLonger * planned_seconds_, planned_seconds_ + kLeastExcessSeconds);
  slow_steps_ = is_slow ? slow_steps_ + 1 : 0;
  if (slow_steps_ < kSlowSteps) return;

  constexpr size_t kMostRanks = 4;
  std::vector<std::string> causes;
  const std::vector<std::string> of_ranks = world_.all_gather(fmt::format("{}", fmt::join(causes_(), "; ")));
  for (size_t rank = 0; rank < of_ranks.size() && causes.size() < kMostRanks; ++rank) {
    if (of_ranks[rank].empty()) continue;
    causes.push_back(of_ranks.size() == 1 ? of_ranks[rank] : fmt::format("on rank {} {}", rank, of_ranks[rank]));
  }
  const std::string pace =
      fmt::format("warning: steps take {}, which is {:.1f} times the {} planned", format_seconds(seconds),
                  seconds / planned_seconds_, format_seconds(planned_seconds_));
  if (!causes.empty()) return notify_(fmt::format("{}: {}", pace, fmt::join(causes, "; ")));
  notify_(
      fmt::format("{}. The GPU's driver gives no cause. Other work may be taking the host's cores or disk{}; "
                  "`spillway trace` shows where the time goes, and `spillway doctor` measures the rates again",
                  pace, world_.size() > 1 ? ", or the link between ranks is slower than the plan assumes" : ""));
}

}  // namespace spillway

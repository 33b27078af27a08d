#include "placement/cost/simulator.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <queue>

#include "runtime/base/error.h"

namespace spillway {
namespace {

using Running = std::array<int, kStreams>;

// Each stream's speed, as a share of its speed alone.
std::array<double, kStreams> speeds(const Running& running, std::span<const Work> work, const Rates& rates) {
  const auto in_use = [&](const Link& link) { return running[link.stream] >= 0; };
  std::array<double, kStreams> speed{};
  speed.fill(1);
  for (const Link& link : kLinks) {
    if (!in_use(link)) continue;
    const bool both_ways = std::ranges::any_of(
        kLinks, [&](const Link& other) { return other.from == link.to && other.to == link.from && in_use(other); });
    const auto [alone, duplex, contended] = rates_of(link, rates);
    double rate = both_ways ? duplex : alone;
    // They share the host's memory. An update that its arithmetic bounds takes less of that, and feels half as much.
    if (running[kHostStream] >= 0 && !runs_on_host(link.stream)) {
      const double share = work[running[kHostStream]].memory_share;
      rate = std::lerp(rate, both_ways ? contended : std::min(alone, 2 * contended), share);
      const double slowed = std::min(1.0, rates.contended_update_bytes / rates.host_update_bytes);
      speed[kHostStream] = std::lerp(1.0, slowed, (1 + share) / 2);
    }
    speed[link.stream] = std::min(1.0, rate / alone);
  }
  return speed;
}

class Simulator {
 public:
  explicit Simulator(const WorkGraph& graph)
      : work_(graph.work),
        first_follower_(work_.size() + 1),
        waiting_(work_.size()),
        next_call_(work_.size(), -1),
        remaining_after_(work_.size()) {
    std::vector<std::pair<int, int>> edges;
    Running last = kNoInstructions;
    for (int i = 0; i < std::ssize(work_); ++i) {
      for (const int dependency : graph.dependencies_of(work_[i])) edges.emplace_back(dependency, i);
      if (!work_[i].is_copy() && last[work_[i].stream] >= 0) edges.emplace_back(last[work_[i].stream], i);
      last[work_[i].stream] = i;
      if (work_[i].follows < 0) continue;
      next_call_[work_[i].follows] = i;
      ++waiting_[i];
    }
    for (const auto& [from, to] : edges) {
      ++first_follower_[from];
      ++waiting_[to];
    }
    std::partial_sum(first_follower_.begin(), first_follower_.end(), first_follower_.begin());
    followers_.resize(edges.size());
    for (const auto& [from, to] : edges) followers_[--first_follower_[from]] = to;
    for (int i = static_cast<int>(work_.size()) - 1; i >= 0; --i) {
      for (const int follower : followers(i)) {
        remaining_after_[i] = std::max(remaining_after_[i], work_[follower].seconds + remaining_after_[follower]);
      }
      if (waiting_[i] == 0) make_ready(i);
    }
  }

  Simulation run(const Rates& rates, double host_speed) {
    Simulation result{.spans = std::vector<Span>(work_.size())};
    Running running = kNoInstructions;
    std::array<double, kStreams> left{};
    for (size_t done = 0; done < work_.size(); ++done) {
      for (int stream = 0; stream < kStreams; ++stream) {
        if (running[stream] >= 0 || ready_[stream].empty()) continue;
        const int next = running[stream] = -ready_[stream].top().second;
        ready_[stream].pop();
        left[stream] = work_[next].seconds;
        result.spans[next].start = result.seconds;
        result.order.push_back(next);
        if (next_call_[next] >= 0 && --waiting_[next_call_[next]] == 0) {
          make_ready(next_call_[next]);
          stream = -1;  // Its stream may have been passed.
        }
      }
      std::array<double, kStreams> speed = speeds(running, work_, rates);
      speed[kHostStream] *= host_speed;
      int first = -1;
      for (int stream = 0; stream < kStreams; ++stream) {
        if (running[stream] >= 0 && (first < 0 || left[stream] / speed[stream] < left[first] / speed[first]))
          first = stream;
      }
      if (first < 0) fail("the schedule's dependencies form a cycle");
      const double elapsed = left[first] / speed[first];
      result.seconds += elapsed;
      for (int stream = 0; stream < kStreams; ++stream)
        left[stream] = std::max(0.0, left[stream] - elapsed * speed[stream]);
      const int finished = std::exchange(running[first], -1);
      result.spans[finished].end = result.seconds;
      for (const int follower : followers(finished)) {
        if (--waiting_[follower] == 0) make_ready(follower);
      }
    }
    return result;
  }

 private:
  std::span<const int> followers(int i) const {
    return {followers_.data() + first_follower_[i], followers_.data() + first_follower_[i + 1]};
  }

  void make_ready(int i) { ready_[work_[i].stream].emplace(remaining_after_[i], -i); }

  const std::vector<Work>& work_;
  std::vector<int> first_follower_;
  std::vector<int> followers_;
  std::vector<int> waiting_;
  std::vector<int> next_call_;           // What waits for each item to start, and not to end.
  std::vector<double> remaining_after_;  // The longest chain of work that waits for each item: its urgency.
  std::array<std::priority_queue<std::pair<double, int>>, kStreams> ready_;
};

}  // namespace

Simulation simulate(const WorkGraph& graph, const Rates& rates, double host_speed) {
  return Simulator(graph).run(rates, host_speed);
}

}  // namespace spillway

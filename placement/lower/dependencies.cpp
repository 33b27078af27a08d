#include "placement/lower/dependencies.h"

#include <algorithm>

#include "runtime/base/range_map.h"

namespace spillway {
namespace {

constexpr double kDiskLatency = 100e-6;

struct LastUsers {
  int writer = -1;
  int task_reader = -1;    // On the compute or the host stream, where the latest stands for all.
  int other_readers = -1;  // The head of a list.
};

class Deriver {
 public:
  explicit Deriver(WorkGraph& graph) : graph_(graph) {}

  void begin(StreamId stream, int index, double seconds) {
    const int first = static_cast<int>(graph_.dependencies.size());
    graph_.work.push_back({stream, index, seconds, first, first});
  }

  void touch(Space space, int64_t address, int64_t bytes, bool writes) {
    const int me = static_cast<int>(graph_.work.size()) - 1;
    RangeMap<LastUsers>& users = users_[static_cast<int>(space)];
    users.visit(address, address + bytes, [&](int64_t, int64_t, LastUsers& last) {
      depend_on(last.writer);
      if (writes) {
        depend_on(last.task_reader);
        for (int link = last.other_readers; link >= 0; link = links_[link].second) depend_on(links_[link].first);
      } else if (const StreamId stream = graph_.work.back().stream; stream != kComputeStream && stream != kHostStream) {
        links_.emplace_back(me, last.other_readers);
        last.other_readers = static_cast<int>(links_.size()) - 1;
      } else {
        last.task_reader = me;
      }
    });
    if (writes) users.assign(address, address + bytes, {.writer = me});
  }

  void depend_on(int other) {
    Work& me = graph_.work.back();
    if (other < 0 || (!me.is_copy() && graph_.work[other].stream == me.stream)) return;
    const std::span<const int> known = graph_.dependencies_of(me);
    if (std::ranges::find(known, other) != known.end()) return;
    graph_.dependencies.push_back(other);
    ++me.end_dependency;
  }

 private:
  WorkGraph& graph_;
  ByTier<RangeMap<LastUsers>> users_;
  std::vector<std::pair<int, int>> links_;
};

}  // namespace

WorkGraph derive_dependencies(const Lowered& lowered, const Section& section, const Rates& rates) {
  WorkGraph graph;
  Deriver deriver(graph);
  auto next = std::ranges::lower_bound(lowered.transfers, section.begin, {}, &Transfer::task);
  const auto add_transfers = [&](int task, bool after) {
    for (; next != lowered.transfers.end() && next->task == task && next->after == after; ++next) {
      const Link& link = *link_on(next->stream);
      const double seconds = static_cast<double>(next->bytes) / rates_of(link, rates).alone;
      deriver.begin(next->stream, static_cast<int>(next - lowered.transfers.begin()),
                    seconds + (runs_on_host(link.stream) ? kDiskLatency : 2 * rates.launch_seconds));
      deriver.touch(link.from, lowered.address(next->from), next->bytes, false);
      deriver.touch(link.to, lowered.address(next->to), next->bytes, true);
    }
  };
  int last_call = -1;
  std::array<int, kGroups> last_of_group{};  // A communicator serves one call at a time, whatever the streams.
  last_of_group.fill(-1);
  for (int index = section.begin; index < section.end; ++index) {
    add_transfers(index, false);
    const Task& task = lowered.program.tasks[index];
    deriver.begin(task.stream(), index, lowered.task_seconds[index]);
    if (task.site == Space::kHost && task.cost.coded_elements > 0)
      graph.work.back().memory_share =
          std::min(1.0, task.cost.bytes / rates.host_update_bytes / lowered.task_seconds[index]);
    if (const std::optional<Communication> communication = task.op->communication()) {
      if (last_call >= 0 && graph.work[last_call].stream != task.stream()) graph.work.back().follows = last_call;
      last_call = static_cast<int>(graph.work.size()) - 1;
      deriver.depend_on(std::exchange(last_of_group[static_cast<int>(communication->group)], last_call));
    }
    const Location* location = &lowered.operands[lowered.first_operand[index]];
    for (const Operand& operand : task.operands) {
      if (operand.buffer != kNoBuffer) {
        deriver.touch(task.site, lowered.address(*location), operand.bytes, operand.access != Access::kRead);
      }
      ++location;
    }
    add_transfers(index, true);
  }
  return graph;
}

}  // namespace spillway

#include <algorithm>
#include <array>

#include "placement/lower/lowering.h"

namespace spillway {
namespace {

// Copies are given more time than they need alone, since the other direction and the CPU slow them. Carried state is
// most of the memory that it shares, so it gets less slack.
constexpr double kSlack = 2;
constexpr double kCarriedSlack = 1.1;
constexpr size_t kActivationDepth = 8;

class Lengthener {
 public:
  Lengthener(Lowered& lowered, const Rates& rates, int prefetch)
      : lowered_(lowered), rates_(rates), prefetch_(prefetch), clock_(1) {
    const std::vector<Task>& tasks = lowered.program.tasks;
    for (size_t i = 0; i < tasks.size(); ++i) {
      clock_.push_back(clock_.back() + (tasks[i].stream() == kComputeStream ? lowered.task_seconds[i] : 0));
    }
  }

  void run() {
    for (const Section& section : lowered_.program.sections) {
      for (const Link& link : kLinks) {
        if (link.to == Space::kDevice) {
          load_ahead(link, section);
        } else if (link.from == Space::kDevice) {
          end_late(queue_of(link, section, &Transfer::from), rates_of(link, rates_).alone, section);
        }
      }
      make_host_ring(section, false, 2 * prefetch_);
      make_host_ring(section, true, std::min(prefetch_, 2));
      if (prefetch_ > 0) outlast_collectives(section);
    }
  }

 private:
  Storage& storage(Location location) { return lowered_.storages[location.storage]; }
  bool is_copy(Location location) { return lowered_.homes[storage(location).buffer] != location.storage; }

  // One that passes through the ring goes at the disk's pace.
  double seconds_of(const Transfer& transfer, double rate) {
    if (storage(transfer.from).in_ring != kNoAddress) rate = std::min(rate, rates_.disk.read_bytes);
    if (storage(transfer.to).in_ring != kNoAddress) rate = std::min(rate, rates_.disk.write_bytes);
    return static_cast<double>(transfer.bytes) / rate;
  }

  // The link's transfers that have a copy, and not a home, at that end.
  std::vector<const Transfer*> queue_of(const Link& link, const Section& section, Location Transfer::*end) {
    std::vector<const Transfer*> queue;
    const auto first = std::ranges::lower_bound(lowered_.transfers, section.begin, {}, &Transfer::task);
    for (auto next = first; next != lowered_.transfers.end() && next->task < section.end; ++next) {
      if (next->stream == link.stream && is_copy((*next).*end)) queue.push_back(&*next);
    }
    return queue;
  }

  void load_ahead(const Link& link, const Section& section) {
    std::vector<const Transfer*> loads = queue_of(link, section, &Transfer::to);
    const auto carried = std::ranges::stable_partition(loads, [](const Transfer* load) { return !load->after; });
    // What the next step updates first is sent back first, so it comes up last.
    std::ranges::stable_sort(carried, std::greater<>(), [&](const Transfer* load) { return storage(load->to).end; });
    const double rate = rates_of(link, rates_).alone;
    begin_early(carried, rate, std::min(section.turn + 1, section.end - 1), true);
    begin_early({loads.begin(), carried.begin()}, rate, section.begin, false);
  }

  // The task that runs at that time, if nothing stalls.
  int task_at(double time) const {
    return static_cast<int>(std::ranges::upper_bound(clock_, time) - clock_.begin()) - 1;
  }

  // For each transfer, the task of the one that is a full queue ahead of it, or with `later` behind it; -1 if none is.
  // Activations queue apart and deeper: a block has several, and the first blocks' have time and room.
  std::vector<int> queue_limits(std::span<const Transfer* const> queue, bool later) {
    std::vector<int> limits(queue.size(), -1);
    std::array<std::vector<int>, 2> tasks;
    for (size_t step = 0; step < queue.size(); ++step) {
      const size_t i = later ? queue.size() - 1 - step : step;
      const bool is_activation = lowered_.program.buffers[storage(queue[i]->to).buffer].kind == BufferKind::kActivation;
      const size_t depth = static_cast<size_t>(prefetch_) * (is_activation ? kActivationDepth : 1);
      std::vector<int>& own = tasks[is_activation ? 1 : 0];
      own.push_back(queue[i]->task);
      if (own.size() > depth) limits[i] = own[own.size() - 1 - depth];
    }
    return limits;
  }

  // As late as possible, with the link serving one at a time.
  void begin_early(std::span<const Transfer* const> queue, double rate, int earliest, bool carried) {
    double next_start = clock_.back();
    const std::vector<int> limits = queue_limits(queue, false);
    for (int i = static_cast<int>(queue.size()) - 1; i >= 0; --i) {
      const Transfer& upload = *queue[i];
      const double seconds = seconds_of(upload, rate);
      next_start = std::min(next_start, clock_[upload.task]) - seconds * (carried ? kCarriedSlack : kSlack);
      int begin = std::clamp(task_at(next_start), earliest, upload.task);
      if (!carried) begin = std::max(begin, limits[i]);
      storage(upload.to).begin = begin;
    }
  }

  void end_late(std::span<const Transfer* const> queue, double rate, const Section& section) {
    double last_end = 0;
    const std::vector<int> limits = queue_limits(queue, true);
    for (size_t i = 0; i < queue.size(); ++i) {
      const Transfer& download = *queue[i];
      Storage& copy = storage(download.from);
      const bool carried = copy.wraps();
      const double seconds = seconds_of(download, rate);
      last_end = std::max(last_end, clock_[download.task + 1]) + seconds * (carried ? kCarriedSlack : kSlack);
      int end = std::min(task_at(last_end), (carried ? section.turn : section.end) - 1);
      if (!carried && limits[i] >= 0) end = std::min(end, limits[i]);
      copy.end = std::max(copy.end, end);
    }
  }

  // Otherwise the next task could get a collective's memory, and would wait for it. A slow link may hold up to the end
  // of the next visit.
  void outlast_collectives(const Section& section) {
    const std::vector<Task>& tasks = lowered_.program.tasks;
    for (int index = section.begin; index < section.end; ++index) {
      if (!tasks[index].overlaps()) continue;
      const int done = std::min(task_at(clock_[index] + kSlack * lowered_.task_seconds[index]), section.end - 1);
      int end = index;
      while (end < done && tasks[end + 1].visit <= tasks[index].visit + 1) ++end;
      for (const Location& location :
           std::span(lowered_.operands).subspan(lowered_.first_operand[index], tasks[index].operands.size())) {
        if (location.storage < 0 || storage(location).fixed || storage(location).wraps()) continue;
        storage(location).end = std::max(storage(location).end, end);
      }
    }
  }

  // The CPU does not keep pace with the device's clock, so its short-lived memory simply takes turns. Of what
  // comes from the disk, it is enough that one slice is read and one written while a third is updated.
  void make_host_ring(const Section& section, bool from_disk, size_t turns) {
    std::vector<Storage*> ring;
    for (Storage& held : lowered_.storages) {
      const bool within = !held.fixed && !held.wraps() && held.begin >= section.begin && held.end < section.end;
      if (within && held.space == Space::kHost && lowered_.program.tasks[held.end].site == Space::kHost &&
          (lowered_.program.buffers[held.buffer].home == Space::kDisk) == from_disk)
        ring.push_back(&held);
    }
    std::ranges::stable_sort(ring, {}, &Storage::begin);
    std::vector<int> starts(ring.size());
    std::ranges::transform(ring, starts.begin(), &Storage::begin);
    if (from_disk) starts.erase(std::ranges::unique(starts).begin(), starts.end());
    for (size_t i = 0, turn = 0; i < ring.size(); ++i) {
      if (i > 0 && (!from_disk || ring[i]->begin != starts[turn])) ++turn;
      ring[i]->end = std::max(ring[i]->end, starts[std::min(turn + turns, starts.size() - 1)]);
    }
  }

  Lowered& lowered_;
  const Rates& rates_;
  int prefetch_;
  std::vector<double> clock_;  // When each task starts on a device that never waits.
};

}  // namespace

void lengthen_lifetimes(Lowered& lowered, const Rates& rates, int prefetch) {
  Lengthener(lowered, rates, prefetch).run();
}

}  // namespace spillway

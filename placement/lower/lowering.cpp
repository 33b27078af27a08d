#include "placement/lower/lowering.h"

#include <algorithm>
#include <numeric>

#include "runtime/io/spill_file.h"

namespace spillway {
namespace {

struct Use {
  int task = 0;
  int operand = 0;
};

// When a copy happens: before or after a task, and in which phases.
struct Moment {
  int task = 0;
  bool after = false;
  Phases phases = kPassPhase;
};

class Lowering {
 public:
  explicit Lowering(Lowered& out) : out_(out), program_(out.program), sections_(program_.tasks.size()) {
    for (int section = 0; section < std::ssize(program_.sections); ++section) {
      std::fill(&sections_[program_.sections[section].begin], sections_.data() + program_.sections[section].end,
                section);
    }
    out_.homes.assign(program_.buffers.size(), -1);
    if (std::ranges::count(program_.buffers, Space::kDisk, &Buffer::home) > 0) host_alignment_ = kDiskBlock;
    index_uses();
  }

  void run() {
    for (id_ = 0; id_ < std::ssize(program_.buffers); ++id_) {
      lower_buffer({uses_.data() + first_use_[id_], uses_.data() + first_use_[id_ + 1]});
    }
    std::ranges::stable_sort(out_.transfers, {}, [](const Transfer& t) { return 2 * t.task + (t.after ? 1 : 0); });
  }

 private:
  void index_uses() {
    first_use_.assign(program_.buffers.size() + 1, 0);
    int operands = 0;
    for (const Task& task : program_.tasks) {
      out_.first_operand.push_back(operands);
      operands += static_cast<int>(task.operands.size());
      for (const Operand& operand : task.operands) {
        if (operand.buffer != kNoBuffer) ++first_use_[operand.buffer + 1];
      }
    }
    out_.operands.resize(operands);
    std::partial_sum(first_use_.begin(), first_use_.end(), first_use_.begin());
    uses_.resize(first_use_.back());
    std::vector<int> next = first_use_;
    for (int task = 0; task < std::ssize(program_.tasks); ++task) {
      for (int i = 0; i < std::ssize(program_.tasks[task].operands); ++i) {
        if (const BufferId id = program_.tasks[task].operands[i].buffer; id != kNoBuffer) uses_[next[id]++] = {task, i};
      }
    }
  }

  const Buffer& buffer() const { return program_.buffers[id_]; }
  const Task& task(Use use) const { return program_.tasks[use.task]; }
  const Operand& operand(Use use) const { return task(use).operands[use.operand]; }
  void locate(Use use, Location location) { out_.operands[out_.first_operand[use.task] + use.operand] = location; }

  int add_storage(Space space, int64_t bytes, int begin, int end) {
    out_.storages.push_back(
        {id_, space, round_up(bytes, space == Space::kDevice ? kAlignment : host_alignment_), begin, end});
    return static_cast<int>(out_.storages.size() - 1);
  }

  // The buffer's home, which from now on lives at least until `position`.
  int home(int position, bool writes) {
    if (out_.homes[id_] < 0) out_.homes[id_] = add_storage(buffer().home, buffer().bytes, position, position);
    Storage& storage = out_.storages[out_.homes[id_]];
    if (!buffer().outlasts_step || !(home_written_ || writes)) {
      storage.end = position;
    } else if (!home_written_) {
      // It is read early in a step, and written later in the same step for the next one.
      storage.begin = position;
      storage.fixed |= storage.end >= position;
    }
    home_written_ |= writes;
    return out_.homes[id_];
  }

  void move(Moment when, Location from, Location to, int64_t bytes) {
    const Space goal = out_.storages[to.storage].space;
    for (Space here = out_.storages[from.storage].space; here != goal;) {
      const Link& hop = first_hop(here, goal);
      const Location next = hop.to == goal ? to : Location{add_storage(hop.to, bytes, when.task, when.task)};
      if (hop.to != goal) out_.storages[next.storage].in_ring = 0;
      out_.transfers.push_back({when.task, when.after, hop.stream, when.phases, from, next, bytes});
      from = next;
      here = hop.to;
    }
  }

  void lower_buffer(std::span<const Use> uses) {
    home_written_ = false;
    const BufferKind kind = buffer().kind;
    if (buffer().persistent() || kind == BufferKind::kInput || kind == BufferKind::kResult) {
      out_.storages[home(0, false)].fixed = true;
    }
    for (size_t first = 0; first < uses.size();) {
      const Use use = uses[first];
      size_t end = first + 1;
      if (task(use).site == buffer().home) {
        locate(use, {home(use.task, operand(use).access != Access::kRead), operand(use).offset});
      } else if (!tier_of(task(use).site).caches) {
        stage(use);
      } else {
        while (end < uses.size() && shares_copy(uses[end - 1], uses[end])) ++end;
        cache(uses.subspan(first, end - first), first == 0, end == uses.size());
      }
      first = end;
    }
  }

  bool shares_copy(Use earlier, Use later) const {
    return task(later).site == task(earlier).site && sections_[earlier.task] == sections_[later.task] &&
           (buffer().retained || task(later).visit <= task(earlier).visit + 1);
  }

  void stage(Use use) {
    const Operand& range = operand(use);
    const int64_t shift = buffer().home == Space::kDisk ? range.offset % kDiskBlock : 0;
    const Location copy{add_storage(task(use).site, shift + range.bytes, use.task, use.task), shift};
    const Location at_home{home(use.task, range.access != Access::kRead), range.offset};
    locate(use, copy);
    if (range.access != Access::kWrite) {
      move({use.task, false, task(use).phases}, at_home, copy, range.bytes);
    }
    if (range.access != Access::kRead) {
      move({use.task, true, task(use).phases}, copy, at_home, range.bytes);
    }
  }

  void cache(std::span<const Use> uses, bool is_first, bool is_last) {
    const int64_t bytes = buffer().bytes;
    const Location copy{add_storage(task(uses.front()).site, bytes, uses.front().task, uses.back().task)};
    int used_in = 0;
    int written_in = 0;
    int last_writer = -1;
    for (const Use use : uses) {
      locate(use, {copy.storage, operand(use).offset});
      used_in |= task(use).phases;
      if (operand(use).access == Access::kRead) continue;
      written_in |= task(use).phases;
      last_writer = use.task;
    }

    const Operand& first = operand(uses.front());
    const bool has_other_content = first.bytes < bytes && (home_written_ || buffer().persistent());
    if (is_first && buffer().carried) {
      const int last_task = program_.sections.back().end - 1;
      out_.storages[copy.storage].begin = last_task;
      move({last_task, true, kClosingPhase}, {home(0, false)}, copy, bytes);
    } else if (first.access != Access::kWrite || has_other_content) {
      const int position = uses.front().task;
      move({position, false, static_cast<Phases>(used_in)}, {home(position, false)}, copy, bytes);
    }

    const bool lasts = buffer().persistent() || buffer().outlasts_step || buffer().kind == BufferKind::kResult;
    if (last_writer >= 0 && (lasts || !is_last)) {
      move({last_writer, true, static_cast<Phases>(written_in)}, copy, {home(last_writer, true)}, bytes);
    }
  }

  Lowered& out_;
  const Program& program_;
  std::vector<int> sections_;  // Of each task.
  std::vector<int> first_use_;
  std::vector<Use> uses_;
  int64_t host_alignment_ = kAlignment;  // Direct I/O needs more, there and on the disk.
  BufferId id_ = 0;
  bool home_written_ = false;
};

}  // namespace

Lowered lower(Program program) {
  Lowered lowered{.program = std::move(program)};
  Lowering(lowered).run();
  return lowered;
}

}  // namespace spillway

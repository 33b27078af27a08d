#include "runtime/schedule/verifier.h"

#include <algorithm>
#include <utility>

#include "runtime/base/error.h"
#include "runtime/base/range_map.h"

namespace spillway {
namespace {

// For each stream, the last of its instructions known to be done. Instructions are numbered across all runs.
using Clock = std::array<int64_t, kStreams>;

constexpr int64_t kNeverWritten = 0;

// A range of an operand, counted in its buffer, and the write that the program means it to hold.
struct Expectation {
  size_t operand = 0;
  int64_t begin = 0;
  int64_t end = 0;
  int64_t version = kNeverWritten;
};

struct Content {
  BufferId buffer = kNoBuffer;
  int64_t shift = 0;  // Offset in the buffer minus address.
  int64_t version = kNeverWritten;
};

struct Touches {
  Clock writes{};
  Clock reads{};
};

class Verifier {
 public:
  explicit Verifier(const Schedule& schedule)
      : schedule_(schedule),
        program_(schedule.program),
        latest_(program_.buffers.size()),
        expectations_(program_.tasks.size()),
        clocks_(schedule.instructions.size()) {
    for_each_buffer([](const Buffer& buffer) { return buffer.persistent(); }, &Verifier::write_at_home);
  }

  // Each way in which a session runs the sections, one step after the other.
  void run_steps() {
    const int last = program_.last_section();
    const Phases closing = kPassPhase | kClosingPhase;
    if (last == 0) {
      for (const Phases phases : {closing, kAllPhases, kAllPhases, kUpdatePhase, closing}) run_step({{0, phases}});
      return;
    }
    const Run opening{0, kPassPhase | kUpdatePhase};
    const Run repeat{1, kPassPhase};
    run_step({{0, kPassPhase}, {last, closing}});
    run_step({opening, {last, kClosingPhase}});
    if (last == 1) run_step({opening, {last, closing}});
    if (last > 1) run_step({opening, repeat, repeat, {last, closing}});
    const Run forward{program_.forward_section, kPassPhase};
    if (forward.section >= 0) run_step({opening, forward, repeat, forward, {last, kClosingPhase}});
    if (forward.section >= 0 && program_.can_reopen()) {
      run_step({opening,
                {last, closing},
                forward,
                repeat,
                {last, closing},
                {last, closing},
                forward,
                {last, kClosingPhase}});
    }
    run_step({{0, kUpdatePhase}});
    run_step({{0, kPassPhase}, {last, closing}});
  }

 private:
  struct Run {
    int section = 0;
    Phases phases = kPassPhase;
  };

  void run_step(std::initializer_list<Run> runs) {
    for (const Run& run : runs) run_section(run.section, run.phases);
    const bool passed = (runs.begin()->phases & kPassPhase) != 0;
    for_each_buffer([&](const Buffer& buffer) { return buffer.persistent() || (passed && buffer.outlasts_step); },
                    &Verifier::expect_at_home);
  }

  template <class... Args>
  [[noreturn]] void reject(fmt::format_string<Args...> message, Args&&... args) const {
    const std::string where =
        current_ < 0 ? "between sections"
                     : fmt::format("instruction {} ({})", current_, label(schedule_, schedule_.instructions[current_]));
    fail("the schedule is wrong: {}: {}", where, fmt::format(message, std::forward<Args>(args)...));
  }

  template <class Filter>
  void for_each_buffer(const Filter& filter, void (Verifier::*action)(BufferId)) {
    for (size_t id = 0; id < program_.buffers.size(); ++id) {
      if (filter(program_.buffers[id])) (this->*action)(static_cast<BufferId>(id));
    }
  }

  void write_at_home(BufferId id) {
    const Buffer& buffer = program_.buffers[id];
    const int64_t home = schedule_.homes[id];
    check_bounds(buffer.home, home, buffer.bytes);
    latest_[id].assign(0, buffer.bytes, ++first_version_);
    contents(buffer.home).assign(home, home + buffer.bytes, {id, -home, first_version_});
  }

  void expect_at_home(BufferId id) { expect_range_at_home(id, 0, program_.buffers[id].bytes); }

  void expect_range_at_home(BufferId id, int64_t offset, int64_t bytes) {
    const Space space = program_.buffers[id].home;
    check_bounds(space, schedule_.homes[id], program_.buffers[id].bytes);
    latest_[id].visit(offset, offset + bytes, [&](int64_t begin, int64_t end, int64_t version) {
      expect(id, {0, begin, end, version}, space, -schedule_.homes[id]);
    });
  }

  // Each write gets a version of its own, across all runs.
  int64_t version_of(int task) const { return first_version_ + 1 + task; }

  // What the section means: its tasks in the program's order, with no addresses.
  void interpret(const Section& section, Phases phases) {
    for (int index = section.begin; index < section.end; ++index) {
      const Task& task = program_.tasks[index];
      expectations_[index].clear();
      if ((task.phases & phases) == 0) continue;
      for (size_t i = 0; i < task.operands.size(); ++i) {
        const Operand& operand = task.operands[i];
        if (operand.buffer == kNoBuffer || operand.access == Access::kWrite) continue;
        latest_[operand.buffer].visit(operand.offset, operand.offset + operand.bytes,
                                      [&](int64_t begin, int64_t end, int64_t version) {
                                        expectations_[index].push_back({i, begin, end, version});
                                      });
      }
      for (const Operand& operand : task.operands) {
        if (operand.buffer == kNoBuffer || operand.access == Access::kRead) continue;
        latest_[operand.buffer].assign(operand.offset, operand.offset + operand.bytes, version_of(index));
      }
    }
  }

  // Every rank must issue its collectives in the program's order.
  void check_call_order(const Instruction& call, int last_call) const {
    if (last_call < 0) return;
    const Instruction& last = schedule_.instructions[last_call];
    if (last.task > call.task || (last.stream != call.stream && (call.follows != last_call || !last.records))) {
      reject("it may be issued out of turn with the collective of instruction {}", last_call);
    }
  }

  void check_group_is_free(int last_of_group) const {
    if (last_of_group < 0) return;
    const StreamId stream = schedule_.instructions[last_of_group].stream;
    if (clocks_[current_][stream] < clocks_[last_of_group][stream]) {
      reject("its group may still be busy with instruction {}", last_of_group);
    }
  }

  void run_section(int section, Phases phases) {
    for_each_buffer([](const Buffer& buffer) { return buffer.kind == BufferKind::kInput; }, &Verifier::write_at_home);
    const Section& tasks = program_.sections[section];
    interpret(tasks, phases);
    std::vector<bool> ran(tasks.end - tasks.begin);
    const int begin = schedule_.section_starts[section];
    std::array<Clock, kStreams> streams{};
    for (Clock& clock : streams) clock.fill(serial_);
    int last_call = -1;
    std::array<int, kGroups> last_of_group{};
    last_of_group.fill(-1);
    for (current_ = begin; current_ < schedule_.section_starts[section + 1]; ++current_) {
      const Instruction& instruction = schedule_.instructions[current_];
      advance(streams[instruction.stream], instruction, begin);
      if (instruction.is_copy()) {
        if ((instruction.phases & phases) != 0) run_copy(instruction);
        continue;
      }
      if (instruction.task < tasks.begin || instruction.task >= tasks.end || ran[instruction.task - tasks.begin]) {
        reject("its task runs twice or in the wrong section");
      }
      ran[instruction.task - tasks.begin] = true;
      if (const std::optional<Communication> call = program_.tasks[instruction.task].op->communication()) {
        check_call_order(instruction, std::exchange(last_call, current_));
        check_group_is_free(std::exchange(last_of_group[static_cast<int>(call->group)], current_));
      }
      if (instruction.phases != program_.tasks[instruction.task].phases) reject("it is not in its task's phase");
      if ((instruction.phases & phases) != 0) run_task(instruction);
    }
    current_ = -1;
    if (std::ranges::count(ran, false) > 0) reject("a task of section {} never runs", section);
    first_version_ += std::ssize(program_.tasks);
    // The host reads each micro-batch's own results before the next one overwrites them.
    for (int task = tasks.begin; task < tasks.end; ++task) {
      if ((program_.tasks[task].phases & phases) != 0) expect_results(program_.tasks[task]);
    }
  }

  void expect_results(const Task& task) {
    for (const Operand& operand : task.operands) {
      if (operand.buffer == kNoBuffer || program_.buffers[operand.buffer].kind != BufferKind::kResult) continue;
      expect_range_at_home(operand.buffer, operand.offset, operand.bytes);
    }
  }

  void advance(Clock& clock, const Instruction& instruction, int section_begin) {
    for (int stream = 0; stream < kStreams; ++stream) {
      const int awaited = instruction.waits[stream];
      if (awaited < 0) continue;
      if (awaited < section_begin || awaited >= current_ || !schedule_.instructions[awaited].records ||
          schedule_.instructions[awaited].stream != stream) {
        reject("it waits for instruction {}, which has recorded no event on that stream by then", awaited);
      }
      for (int other = 0; other < kStreams; ++other) clock[other] = std::max(clock[other], clocks_[awaited][other]);
    }
    clock[instruction.stream] = ++serial_;
    clocks_[current_] = clock;
  }

  void run_copy(const Instruction& copy) {
    if (link_on(copy.stream) == nullptr) reject("a copy is not on a copy stream");
    touch(copy.from_space(), copy.from, copy.bytes, false);
    touch(copy.to_space(), copy.to, copy.bytes, true);
    const int64_t distance = copy.to - copy.from;
    contents(copy.from_space())
        .visit(copy.from, copy.from + copy.bytes, [&](int64_t begin, int64_t end, Content found) {
          found.shift -= distance;
          contents(copy.to_space()).assign(begin + distance, end + distance, found);
        });
  }

  void run_task(const Instruction& instruction) {
    const Task& task = program_.tasks[instruction.task];
    if (instruction.stream != task.stream()) reject("wrong stream");
    const int64_t version = version_of(instruction.task);
    const int64_t* addresses = &schedule_.addresses[instruction.first_address];
    const auto for_each_operand = [&](Access access, const auto& body) {
      for (size_t i = 0; i < task.operands.size(); ++i) {
        if (task.operands[i].buffer != kNoBuffer && task.operands[i].access == access)
          body(task.operands[i], addresses[i]);
      }
    };
    const auto write = [&](const Operand& operand, int64_t address) {
      touch(task.site, address, operand.bytes, true);
      contents(task.site).assign(address, address + operand.bytes, {operand.buffer, operand.offset - address, version});
    };
    const auto expect_whole = [&](const Operand& operand, int64_t address) {
      expect(operand.buffer, {0, operand.offset, operand.offset + operand.bytes, version}, task.site,
             operand.offset - address);
    };
    // Outputs come first, so that one which overlaps an input spoils that read. One that overlaps another is not whole.
    for_each_operand(Access::kWrite, write);
    for_each_operand(Access::kRead,
                     [&](const Operand& operand, int64_t address) { touch(task.site, address, operand.bytes, false); });
    for (const Expectation& expected : expectations_[instruction.task]) {
      const Operand& operand = task.operands[expected.operand];
      expect(operand.buffer, expected, task.site, operand.offset - addresses[expected.operand]);
    }
    for_each_operand(Access::kUpdate, write);
    for_each_operand(Access::kWrite, expect_whole);
  }

  void check_bounds(Space space, int64_t address, int64_t bytes) const {
    if (address < 0 || bytes < 0 || address + bytes > schedule_.bytes_in(space)) {
      reject("{} bytes at {} lie outside a space of {}", bytes, address, schedule_.bytes_in(space));
    }
  }

  void touch(Space space, int64_t address, int64_t bytes, bool writes) {
    check_bounds(space, address, bytes);
    const Clock& now = clocks_[current_];
    const StreamId mine = schedule_.instructions[current_].stream;
    RangeMap<Touches>& touches = touches_[static_cast<int>(space)];
    touches.visit(address, address + bytes, [&](int64_t begin, int64_t, Touches& earlier) {
      for (int stream = 0; stream < kStreams; ++stream) {
        if (earlier.writes[stream] > now[stream] || (writes && earlier.reads[stream] > now[stream])) {
          reject("it races with the {} stream at address {}", name_of(static_cast<StreamId>(stream)), begin);
        }
      }
      earlier.reads[mine] = now[mine];
    });
    if (!writes) return;
    Touches written;
    written.writes[mine] = now[mine];
    touches.assign(address, address + bytes, written);
  }

  void expect(BufferId id, const Expectation& expected, Space space, int64_t shift) {
    const Buffer& buffer = program_.buffers[id];
    if (expected.version == kNeverWritten)
      reject("nothing has written the {} of {}", name_of(buffer.kind), buffer.name);
    check_bounds(space, expected.begin - shift, expected.end - expected.begin);
    contents(space).visit(expected.begin - shift, expected.end - shift, [&](int64_t at, int64_t, const Content& found) {
      if (found.buffer == id && found.shift == shift && found.version == expected.version) return;
      reject("address {} does not hold the right version of the {} of {}", at, name_of(buffer.kind), buffer.name);
    });
  }

  RangeMap<Content>& contents(Space space) { return contents_[static_cast<int>(space)]; }

  const Schedule& schedule_;
  const Program& program_;
  std::vector<RangeMap<int64_t>> latest_;               // For each buffer, by the program.
  std::vector<std::vector<Expectation>> expectations_;  // For each task.
  ByTier<RangeMap<Content>> contents_;
  ByTier<RangeMap<Touches>> touches_;
  std::vector<Clock> clocks_;
  int64_t serial_ = 0;
  int64_t first_version_ = 0;
  int current_ = -1;
};

}  // namespace

void verify(const Schedule& schedule, int64_t device_limit, int64_t host_limit) {
  if (schedule.bytes_in(Space::kDevice) > device_limit || schedule.bytes_in(Space::kHost) > host_limit) {
    fail("the schedule is wrong: its {} device bytes or {} host bytes are over the budget",
         schedule.bytes_in(Space::kDevice), schedule.bytes_in(Space::kHost));
  }
  Verifier(schedule).run_steps();
}

}  // namespace spillway

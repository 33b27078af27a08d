#include "runtime/schedule/verifier.h"

#include <gmock/gmock.h>

#include <algorithm>

#include "tests/support/tiny_schedule.h"
#include "tests/support/training.h"

namespace spillway::test {
namespace {

using ::testing::HasSubstr;

std::string objection(const Schedule& schedule, int64_t device_limit = INT64_MAX, int64_t host_limit = INT64_MAX) {
  try {
    verify(schedule, device_limit, host_limit);
    return "";
  } catch (const Error& error) {
    return error.what();
  }
}

TEST(Verifier, HoldsEachSpaceToItsBudgetToTheByte) {
  const TinySchedule tiny;
  EXPECT_EQ(objection(tiny.schedule, 512, 512), "");
  EXPECT_THAT(objection(tiny.schedule, 511, 512), HasSubstr("over the budget"));
  EXPECT_THAT(objection(tiny.schedule, 512, 511), HasSubstr("over the budget"));
}

TEST(Verifier, NamesTheInstructionAndItsFault) {
  using T = TinySchedule;
  const std::vector<std::pair<void (*)(T&), std::string>> faults = {
      {[](T& t) { t.at(T::kDouble).waits.fill(-1); }, "instruction 1 (lambda): it races with the upload stream"},
      {[](T& t) { t.at(T::kIncrement).waits.fill(-1); }, "instruction 2 (lambda): it races with the upload stream"},
      {[](T& t) { t.at(T::kDownload).waits.fill(-1); }, "races with the compute stream at address 256"},
      {[](T& t) { t.at(T::kUpload).records = false; }, "waits for instruction 0, which has recorded no event"},
      {[](T& t) { t.at(T::kUpload).waits[kComputeStream] = T::kDouble; }, "waits for instruction 1"},
      {[](T& t) { t.at(T::kDownload).waits[kHostStream] = T::kDouble; }, "no event on that stream"},
      {[](T& t) { t.at(T::kUpload).bytes -= 1; }, "address 255 does not hold the right version of the weights of w"},
      {[](T& t) { t.at(T::kUpload).phases = kUpdatePhase; }, "right version of the weights of w"},
      {[](T& t) { t.at(T::kDownload).phases = kUpdatePhase; }, "right version of the results of r"},
      {[](T& t) { t.at(T::kDownload).bytes = 0; }, "right version of the results of r"},
      {[](T& t) { t.at(T::kDownload).to += 1; }, "256 bytes at 257 lie outside a space of 512"},
      {[](T& t) { t.at(T::kUpload).from = -1; }, "outside a space"},
      {[](T& t) { t.at(T::kIncrement).phases = kPassPhase; }, "not in its task's phase"},
      {[](T& t) { t.at(T::kIncrement).stream = kComputeStream; }, "wrong stream"},
      {[](T& t) { t.at(T::kDownload).stream = kComputeStream; }, "not on a copy stream"},
      {[](T& t) { t.twice.talks = t.increment.talks = Communication{}; }, "out of turn"},
      {[](T& t) {
         t.twice.talks = t.increment.talks = Communication{};
         t.at(T::kIncrement).follows = T::kDouble;
       },
       "its group may still be busy with instruction 1"},
      {[](T& t) { t.at(T::kIncrement) = t.at(T::kDouble); }, "runs twice"},
      {[](T& t) { t.at(T::kIncrement) = t.at(T::kDownload); }, "never runs"},
      {[](T& t) { t.schedule.addresses[1] = 128; }, "right version of the weights of w"},
      {[](T& t) { t.schedule.homes[1] = 0; }, "right version of the results of r"},
      {[](T& t) { t.schedule.space_bytes[0] -= 1; }, "outside a space of 511"},
      {[](T& t) { t.schedule.program.buffers[0].kind = BufferKind::kActivation; }, "nothing has written"},
      // The host's update would now come first, so the uploaded weight is stale, but only from the second step on.
      {[](T& t) {
         std::swap(t.schedule.program.tasks[0], t.schedule.program.tasks[1]);
         std::swap(t.at(T::kDouble).task, t.at(T::kIncrement).task);
       },
       "right version of the weights of w"}};
  for (const auto& [damage, message] : faults) {
    TinySchedule tiny;
    damage(tiny);
    EXPECT_THAT(objection(tiny.schedule), HasSubstr(message));
  }
}

struct Touch {
  Space space;
  int64_t address;
  int64_t bytes;
  bool writes;
};

std::vector<Touch> touches_of(const Schedule& schedule, const Instruction& instruction) {
  if (instruction.is_copy()) {
    return {{instruction.from_space(), instruction.from, instruction.bytes, false},
            {instruction.to_space(), instruction.to, instruction.bytes, true}};
  }
  std::vector<Touch> touches;
  const Task& task = schedule.program.tasks[instruction.task];
  for (size_t i = 0; i < task.operands.size(); ++i) {
    const Operand& operand = task.operands[i];
    if (operand.buffer == kNoBuffer) continue;
    touches.push_back(
        {task.site, schedule.addresses[instruction.first_address + i], operand.bytes, operand.access != Access::kRead});
  }
  return touches;
}

// A second opinion on races, from every pair of instructions in a section.
class RaceFinder {
 public:
  explicit RaceFinder(const Schedule& schedule) : conflicts_(schedule.instructions.size()) {
    std::vector<std::vector<Touch>> touches;
    for (const Instruction& instruction : schedule.instructions) touches.push_back(touches_of(schedule, instruction));
    for (size_t section = 0; section + 1 < schedule.section_starts.size(); ++section) {
      for (int later = schedule.section_starts[section]; later < schedule.section_starts[section + 1]; ++later) {
        for (int earlier = schedule.section_starts[section]; earlier < later; ++earlier) {
          if (conflict(touches[earlier], touches[later])) conflicts_[later].push_back(earlier);
        }
      }
    }
  }

  // For the same instructions with other waits.
  bool finds_race(const Schedule& schedule) const {
    for (size_t later = 0; later < conflicts_.size(); ++later) {
      // On each stream, the last instruction that a chain of waits puts before this one.
      std::array<int, kStreams> before{};
      before.fill(-1);
      before[schedule.instructions[later].stream] = static_cast<int>(later);
      const int first = conflicts_[later].empty() ? static_cast<int>(later) : conflicts_[later].front();
      for (auto i = static_cast<int>(later); i > first; --i) {
        const Instruction& instruction = schedule.instructions[i];
        if (i > before[instruction.stream]) continue;
        for (int stream = 0; stream < kStreams; ++stream)
          before[stream] = std::max(before[stream], instruction.waits[stream]);
      }
      for (const int earlier : conflicts_[later]) {
        if (earlier > before[schedule.instructions[earlier].stream]) return true;
      }
    }
    return false;
  }

 private:
  static bool conflict(const std::vector<Touch>& first, const std::vector<Touch>& second) {
    for (const Touch& a : first) {
      for (const Touch& b : second) {
        const bool overlap = a.space == b.space && a.address < b.address + b.bytes && b.address < a.address + a.bytes;
        if (overlap && (a.writes || b.writes)) return true;
      }
    }
    return false;
  }

  std::vector<std::vector<int>> conflicts_;  // For each instruction, the earlier ones.
};

// Real schedules: one with a deferred update and three sections, and one with a prompt update and one section.
class BrokenSchedules : public ::testing::TestWithParam<bool> {
 protected:
  BrokenSchedules() {
    recipe_.config.layers = 1;
    recipe_.step.max_grad_norm = GetParam() ? 1 : 0;
    recipe_.place = at_random(3, GetParam() ? 1 : 3);
    recipe_.delayed = false;
    step_ = recipe_.make_step();
    good_ = make_plan({*step_, reference_machine()}, recipe_.place(*step_)).schedule;
  }

  // Applies damage(schedule, i) for each i below `count` in turn; it returns false where it has nothing to do. Whatever
  // the verifier lets pass must give the same bits when it runs. Returns the share that was rejected.
  double share_rejected(size_t count, const std::function<bool(Schedule&, size_t)>& damage) {
    const Tensors expected = outcome(recipe_);
    int tried = 0;
    int passed = 0;
    for (size_t i = 0; i < count; ++i) {
      Schedule broken = good_;
      if (!damage(broken, i)) continue;
      ++tried;
      if (!objection(broken).empty()) continue;
      ++passed;
      Recipe recipe = recipe_;
      recipe.tamper = [&](Schedule& schedule) { damage(schedule, i); };
      EXPECT_EQ(first_difference(outcome(recipe), expected), "") << "after damage " << i;
    }
    EXPECT_GT(tried, 10);
    return 1 - static_cast<double>(passed) / tried;
  }

  Recipe recipe_;
  std::unique_ptr<TrainingStep> step_;
  Schedule good_;
};
INSTANTIATE_TEST_SUITE_P(With, BrokenSchedules, ::testing::Bool(),
                         [](const auto& test) { return test.param ? "DeferredUpdate" : "PromptUpdate"; });

TEST_P(BrokenSchedules, ADroppedWaitIsRejectedExactlyWhenItMakesARace) {
  const RaceFinder finder(good_);
  ASSERT_FALSE(finder.finds_race(good_));
  int races = 0;
  Schedule broken = good_;
  for (Instruction& instruction : broken.instructions) {
    for (int& wait : instruction.waits) {
      if (wait < 0) continue;
      const int dropped = std::exchange(wait, -1);
      const bool races_now = finder.finds_race(broken);
      races += races_now ? 1 : 0;
      EXPECT_EQ(!objection(broken).empty(), races_now) << label(broken, instruction) << " after " << dropped;
      wait = dropped;
    }
  }
  EXPECT_GT(races, 20);
}

TEST_P(BrokenSchedules, ACopyThatIsDroppedOrCutShort) {
  const auto damage = [](Schedule& schedule, size_t i) {
    Instruction& instruction = schedule.instructions[i];
    instruction.bytes = i % 2 == 0 ? 0 : instruction.bytes - 1;
    return instruction.is_copy();
  };
  EXPECT_GT(share_rejected(good_.instructions.size(), damage), 0.85);
}

TEST_P(BrokenSchedules, ACopyInTheWrongPhase) {
  const auto damage = [](Schedule& schedule, size_t i) {
    Instruction& instruction = schedule.instructions[i];
    instruction.phases = instruction.phases == kUpdatePhase ? kPassPhase : kUpdatePhase;
    return instruction.is_copy();
  };
  EXPECT_GT(share_rejected(good_.instructions.size(), damage), 0.85);
}

TEST_P(BrokenSchedules, ACopyWithAShiftedEnd) {
  const auto damage = [](Schedule& schedule, size_t i) {
    Instruction& instruction = schedule.instructions[i];
    (i % 2 == 0 ? instruction.from : instruction.to) += kAlignment;
    return instruction.is_copy();
  };
  EXPECT_GT(share_rejected(good_.instructions.size(), damage), 0.9);
}

// A workspace may lie anywhere that is free.
TEST_P(BrokenSchedules, AnOperandAtAShiftedAddress) {
  const auto damage = [](Schedule& schedule, size_t i) {
    int64_t& address = schedule.addresses[3 * i];
    if (address == kNoAddress) return false;
    address += i % 2 == 0 ? kAlignment : -kAlignment;
    return true;
  };
  EXPECT_GT(share_rejected(good_.addresses.size() / 3, damage), 0.85);
}

TEST_P(BrokenSchedules, NeighboursOnAStreamThatTradePlaces) {
  const auto damage = [](Schedule& schedule, size_t i) {
    const auto first = schedule.instructions.begin() + static_cast<int>(4 * i);
    const auto second = std::ranges::find(first + 1, schedule.instructions.end(), first->stream, &Instruction::stream);
    if (second == schedule.instructions.end()) return false;
    std::swap(*first, *second);
    std::swap(first->waits, second->waits);
    std::swap(first->records, second->records);
    return true;
  };
  EXPECT_GT(share_rejected(good_.instructions.size() / 4, damage), 0.4);
}

TEST_P(BrokenSchedules, AHomeThatMoved) {
  const auto damage = [](Schedule& schedule, size_t id) {
    const Buffer& buffer = schedule.program.buffers[id];
    schedule.homes[id] += kAlignment;
    return buffer.persistent() || buffer.outlasts_step || buffer.kind == BufferKind::kInput ||
           buffer.kind == BufferKind::kResult;
  };
  EXPECT_EQ(share_rejected(good_.homes.size(), damage), 1);
}

}  // namespace
}  // namespace spillway::test

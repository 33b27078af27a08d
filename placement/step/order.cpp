#include "placement/step/order.h"

#include <algorithm>
#include <utility>

namespace spillway {
namespace {

// A pipeline fills and drains once a round, and a program grows with the round.
int most_slots_in_pipeline(int stages) { return std::max(128, 16 * stages); }

// What is left of one direction of one pass.
struct Remainder {
  std::span<Task> tasks;
  int units = 0;
  bool begun = false;

  std::span<Task> take(const Unit& unit) {
    const auto is_later = [&](const Task& task) {
      return unit.backward ? task.block < unit.block : task.block > unit.block;
    };
    const size_t count = --units == 0 ? tasks.size() : std::ranges::find_if(tasks, is_later) - tasks.begin();
    return std::exchange(tasks, tasks.subspan(count)).first(count);
  }
};

// A send and the receive that follows it are one call. Apart, two neighbours would both wait in their sends.
class Exchanges {
 public:
  Exchanges(Program& program, Weave& weave) : program_(program), weave_(weave) {}

  void add(const Op& with, std::span<const Operand> operands, bool backward) {
    if (operands.empty()) return;
    if (with_ != &with) flush();
    with_ = &with;
    operands_.insert(backward ? operands_.end() : operands_.begin(), operands.begin(), operands.end());
  }

  void flush() {
    if (operands_.empty()) return;
    Task task = make_task(program_, *with_, std::exchange(operands_, {}));
    weave_.append({&task, 1});
  }

 private:
  Program& program_;
  Weave& weave_;
  const Op* with_ = nullptr;
  std::vector<Operand> operands_;
};

}  // namespace

std::vector<Round> rounds_for(int micro_batches, const Order& order, int stages, bool open_ended) {
  if (stages == 1) {
    const int slots = std::min(order.together, micro_batches);
    const int count = ceil_div(micro_batches, slots);
    if (count <= 2 && !open_ended) return std::vector<Round>(count, {slots});
    return {{slots}, {slots, std::max(count - 2, 0)}, {slots, count > 1 ? 1 : 0}};
  }
  const int most = most_slots_in_pipeline(stages);
  if (open_ended) {
    const int count = ceil_div(micro_batches, most / 2);
    const int slots = ceil_div(micro_batches, count);
    return {{slots}, {slots, count - 1}, {1, 0}};
  }
  if (micro_batches <= most) return {{micro_batches}};
  const int count = ceil_div(micro_batches - 2, most);
  return {{1}, {ceil_div(micro_batches - 2, count), count}, {1}};
}

std::vector<Unit> units_for(int slots, const Order& order, int first_block, int end_block, int later_stages) {
  std::vector<Unit> units;
  const auto add = [&](int group, bool backward) {
    for (int index = first_block; index < end_block; ++index) {
      for (int slot = group * order.together; slot < std::min(slots, (group + 1) * order.together); ++slot) {
        units.push_back({backward ? end_block - 1 - (index - first_block) : index, slot, backward});
      }
    }
  };
  const int groups = ceil_div(slots, order.together);
  const int ahead = std::min(later_stages, groups);
  for (int group = 0; group < groups + ahead; ++group) {
    if (group < groups) add(group, false);
    if (group >= ahead) add(group - ahead, true);
  }
  return units;
}

Weave UnitWeaver::weave(Program& program, std::vector<Pass> passes, std::span<const Unit> units) const {
  std::vector<std::array<Remainder, 2>> remainders;
  remainders.reserve(passes.size());
  for (Pass& pass : passes) remainders.push_back({Remainder{pass.forward}, Remainder{pass.backward}});
  for (const Unit& unit : units) ++remainders[unit.slot][unit.backward ? 1 : 0].units;

  Weave weave;
  Exchanges exchanges(program, weave);
  for (const Unit& unit : units) {
    const Pass& pass = passes[unit.slot];
    Remainder& remainder = remainders[unit.slot][unit.backward ? 1 : 0];
    const auto cross = [&](bool to_next) {
      const Crossings& side = to_next ? pass.after : pass.before;
      exchanges.add(to_next ? with_next_ : with_previous_, unit.backward ? side.backward : side.forward, unit.backward);
    };
    if (!std::exchange(remainder.begun, true)) cross(unit.backward);
    exchanges.flush();
    if (unit.backward) weave.mark_turn();
    weave.append(remainder.take(unit));
    if (remainder.units == 0) cross(!unit.backward);
  }
  exchanges.flush();
  return weave;
}

}  // namespace spillway

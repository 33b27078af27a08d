#pragma once

// The order of a step's work, as data.

#include <vector>

#include "placement/placement.h"
#include "placement/step/weave.h"
#include "runtime/ops/collectives.h"

namespace spillway {

// One micro-batch's way through one block.
struct Unit {
  int block = 0;
  int slot = 0;
  bool backward = false;

  bool operator==(const Unit&) const = default;
};

// What becomes one section of the program.
struct Round {
  int slots = 1;
  int repeats = 1;
};

// How a rank's micro-batches are grouped into sections. An open-ended step has all three, however short it is planned.
std::vector<Round> rounds_for(int micro_batches, const Order& order, int stages, bool open_ended);

// Micro-batches go forward `order.together` at a time. Enough such groups run ahead to fill the later stages, and then
// one goes forward and one backward in turn. With one stage that is each group after the other.
std::vector<Unit> units_for(int slots, const Order& order, int first_block, int end_block, int later_stages);

// Lays out passes unit by unit, with what a stage sends to its neighbours and receives from them.
class UnitWeaver {
 public:
  explicit UnitWeaver(const Mesh& mesh) : with_previous_(mesh, -1), with_next_(mesh, 1) {}

  Weave weave(Program& program, std::vector<Pass> passes, std::span<const Unit> units) const;

 private:
  ops::StageExchangeOp with_previous_;
  ops::StageExchangeOp with_next_;
};

}  // namespace spillway

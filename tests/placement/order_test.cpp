#include "placement/step/order.h"

#include <gtest/gtest.h>

namespace spillway {
namespace {

// A forward unit is its block in small letters and its slot, and a backward one has capitals.
std::string spelled(int slots, int together, int later_stages) {
  std::string text;
  for (const Unit& unit : units_for(slots, {together}, 0, 2, later_stages)) {
    text += {static_cast<char>((unit.backward ? 'A' : 'a') + unit.block), static_cast<char>('0' + unit.slot), ' '};
  }
  return text;
}

TEST(Order, ThreeOrdersAreThreeListsOfUnits) {
  EXPECT_EQ(spelled(2, 1, 0), "a0 b0 B0 A0 a1 b1 B1 A1 ");
  EXPECT_EQ(spelled(2, 2, 0), "a0 a1 b0 b1 B0 B1 A0 A1 ");
  EXPECT_EQ(spelled(3, 1, 1), "a0 b0 a1 b1 B0 A0 a2 b2 B1 A1 B2 A2 ");
}

TEST(Order, RoundsHoldEveryMicroBatchInAProgramOfBoundedSize) {
  for (const int stages : {1, 2, 8}) {
    for (const bool open_ended : {false, true}) {
      for (int micro_batches = 1; micro_batches < 2000; micro_batches += 1 + micro_batches / 9) {
        int written = 0;
        int run = 0;
        int runs = 0;
        for (const Round& round : rounds_for(micro_batches, {}, stages, open_ended)) {
          written += round.slots;
          run += round.slots * round.repeats;
          runs += round.repeats;
        }
        EXPECT_LE(written, stages == 1 ? 3 : 130);
        EXPECT_GE(run, micro_batches);
        EXPECT_LT(run, micro_batches + runs) << "empty slots";
      }
    }
  }
}

}  // namespace
}  // namespace spillway

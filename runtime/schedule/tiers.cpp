#include "runtime/schedule/tiers.h"

#include "runtime/base/error.h"

namespace spillway {

// Backwards from the goal, a hop at a time.
const Link& first_hop(Space from, Space to) {
  const auto bit = [](Space space) { return 1U << static_cast<int>(space); };
  for (unsigned reached = bit(to), before = 0; reached != before;) {
    before = reached;
    for (const Link& link : kLinks) {
      if ((before & bit(link.to)) == 0) continue;
      if (link.from == from) return link;
      reached |= bit(link.from);
    }
  }
  fail("no links lead from memory {} to memory {}", static_cast<int>(from), static_cast<int>(to));
}

}  // namespace spillway

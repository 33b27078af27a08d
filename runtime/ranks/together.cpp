#include "runtime/ranks/together.h"

#include <algorithm>

namespace spillway {

bool on_any_rank(World& world, bool mine) {
  return std::ranges::max(all_gather_value(world, static_cast<int>(mine))) != 0;
}

void fail_together(World& world, const std::function<void()>& body) {
  if (world.size() == 1) return body();
  constexpr char kRefused = 'R';
  std::string mine;
  try {
    body();
  } catch (const std::exception& error) {
    mine = fmt::format("{}{}", dynamic_cast<const Refusal*>(&error) != nullptr ? kRefused : 'E', error.what());
  }
  const std::vector<std::string> all = world.all_gather(mine);
  const auto first = std::ranges::find_if_not(all, &std::string::empty);
  if (first == all.end()) return;
  const std::string message =
      first == all.begin() ? first->substr(1) : fmt::format("on rank {}: {}", first - all.begin(), first->substr(1));
  if (first->front() == kRefused) throw Refusal(message);
  throw Error(message);
}

void on_first_rank(World& world, const std::function<void()>& body) {
  fail_together(world, [&] {
    if (world.rank() == 0) body();
  });
}

}  // namespace spillway

#include "runtime/kernels/abilities.h"

#include <algorithm>
#include <array>
#include <charconv>

#include "runtime/base/error.h"

namespace spillway {
namespace {

constexpr int kOldest = 80;

// The first that occurs in a name counts.
constexpr std::array<std::pair<std::string_view, int>, 16> kCards = {{{"H100", 90},
                                                                      {"H20", 90},
                                                                      {"H800", 90},
                                                                      {"B200", 100},
                                                                      {"B300", 103},
                                                                      {"GB10", 121},
                                                                      {"Ada", 89},
                                                                      {"RTX PRO", 120},
                                                                      {"RTX 50", 120},
                                                                      {"RTX 40", 89},
                                                                      {"L4", 89},
                                                                      {"RTX 30", 86},
                                                                      {"RTX A", 86},
                                                                      {"A100", 80},
                                                                      {"A10", 86},
                                                                      {"A40", 86}}};

}  // namespace

Abilities usual_abilities(int compute_capability) { return {compute_capability, 91400, true}; }

Abilities abilities_by_name(std::string_view name) {
  for (const auto& [part, compute_capability] : kCards) {
    if (name.find(part) != std::string_view::npos) return usual_abilities(compute_capability);
  }
  return usual_abilities(kOldest);
}

Abilities common_abilities(std::span<const Abilities> devices) {
  Abilities common = devices.front();
  for (const Abilities& device : devices) {
    const int least = std::min(common.compute_capability, device.compute_capability);
    common = {device.generation() == common.generation() ? least : std::min(least, kOldest),
              std::min(common.cudnn_version, device.cudnn_version), common.has_cutlass && device.has_cutlass};
  }
  return common;
}

Abilities posing_as(Abilities own, std::string_view text) {
  int major = 0;
  const char* end = std::from_chars(text.data(), text.data() + text.size(), major).ptr;
  const std::string_view rest = text.substr(end - text.data());
  if (major < kOldest / 10 || major > 99 || rest.size() != 2 || rest[0] != '.' || rest[1] < '0' || rest[1] > '9') {
    refuse("{} must be a compute capability from 8.0 up, such as 8.6, or not be set", kPoseVariable);
  }
  if (major == 9 && own.generation() != 9) {
    refuse("{}={} asks for kernels that only Hopper GPUs run; unset it, or name another", kPoseVariable, text);
  }
  own.compute_capability = 10 * major + (rest[1] - '0');
  return own;
}

}  // namespace spillway

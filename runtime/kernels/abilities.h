#pragma once

#include <span>
#include <string_view>

namespace spillway {

// All that the choice of kernels depends on. It is plain data, so the choices for any card can be made without it.
struct Abilities {
  int compute_capability = 0;  // 86 stands for 8.6, and 0 for the CPU.
  int cudnn_version = 0;       // 91400 stands for 9.14.0, and 0 for none, or none with the NVRTC that it needs.
  bool has_cutlass = false;    // The build has Hopper's grouped products.

  bool is_gpu() const { return compute_capability > 0; }
  int generation() const { return compute_capability / 10; }
  bool multiplies_fp8() const { return !is_gpu() || compute_capability >= 89; }  // The CPU emulates it.
  bool operator==(const Abilities&) const = default;
};

// Of such a card, with every library in place.
Abilities usual_abilities(int compute_capability);

// From the name that the driver gives a card. One that is not known counts as 8.0, whose kernels run on all.
Abilities abilities_by_name(std::string_view name);

// What all of these devices can run, so that ranks plan alike.
Abilities common_abilities(std::span<const Abilities> devices);

// The card's own, but for the compute capability that `text`, such as "8.6", names. Refuses what the card cannot run.
Abilities posing_as(Abilities own, std::string_view text);

// The environment's variable that holds such a text.
constexpr const char* kPoseVariable = "SPILLWAY_COMPUTE_CAPABILITY";

}  // namespace spillway

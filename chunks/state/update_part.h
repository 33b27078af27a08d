#pragma once

#include <cstdint>

namespace spillway {

// What an update stores. The weights first and then the moments come to the same bits as the whole.
enum class UpdatePart : uint8_t { kWhole, kWeights, kMoments };
constexpr int kUpdateParts = 3;

}  // namespace spillway

#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "runtime/base/units.h"
#include "runtime/io/file.h"

namespace spillway {

// A piece has a checksum for each block of this size, so that any range can be read and verified at once.
constexpr int64_t kChecksumBlockBytes = kMiB;

// XXH3, 64 bits, seed 0.
uint64_t checksum_of(std::span<const std::byte> bytes);

// The same, of a file's first bytes.
uint64_t checksum_of(const File& file, int64_t bytes);

}  // namespace spillway

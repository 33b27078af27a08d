#include "chunks/checkpoint/checksum.h"

#include <algorithm>
#include <vector>

#include "runtime/base/hash.h"

namespace spillway {

uint64_t checksum_of(std::span<const std::byte> bytes) { return Hash().add(bytes).value(); }

uint64_t checksum_of(const File& file, int64_t bytes) {
  Hash hash;
  std::vector<std::byte> block;
  for (int64_t done = 0; done < bytes; done += std::ssize(block)) {
    block.resize(std::min(kChecksumBlockBytes, bytes - done));
    file.read(done, block);
    hash.add(block);
  }
  return hash.value();
}

}  // namespace spillway

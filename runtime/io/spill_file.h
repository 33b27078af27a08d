#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <span>
#include <vector>

#include "runtime/io/crew.h"
#include "runtime/io/file.h"

namespace spillway {

// Direct I/O wants addresses, offsets and lengths that are multiples of this.
constexpr int64_t kDiskBlock = 4096;

// The file system that holds a folder, which need not exist yet.
struct DiskInfo {
  int64_t free_bytes = 0;  // INT64_MAX if it does not say.
  bool is_memory = false;  // tmpfs or ramfs.
  uint64_t identity = 0;   // The same for any two folders on it.
};

DiskInfo examine_disk(const std::filesystem::path& folder);

// The disk's part of a run's memory. The file has no name, so it vanishes however the process ends, and any number of
// runs can share a folder. One thread may read while another writes other bytes.
class SpillFile {
 public:
  // Makes the folder, and takes all the room, which reads as zeros. Refuses if it cannot.
  SpillFile(const std::filesystem::path& folder, int64_t bytes);

  // If not, the bytes pass through the page cache, and are dropped from it at once.
  bool is_direct() const { return direct_; }

  // Any range will do, and several threads share it. Bytes are copied once more unless their address and their offset
  // are equal modulo kDiskBlock. Both throw Error.
  void read(int64_t offset, std::span<std::byte> out);
  void write(int64_t offset, std::span<const std::byte> bytes);

 private:
  // Threads with a buffer each.
  struct Direction {
    Direction();
    std::span<std::byte> buffer(int member);

    std::vector<std::byte> buffers;
    Crew crew;
  };

  void read_blocks(int64_t offset, std::span<std::byte> out) const;
  void write_blocks(int64_t offset, std::span<const std::byte> bytes);

  File file_;
  bool direct_ = false;
  Direction readers_;
  Direction writers_;
};

}  // namespace spillway

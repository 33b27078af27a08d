#pragma once

#include <filesystem>
#include <optional>

#include "runtime/io/file.h"

namespace spillway {

// A lock on a regular file, since one on a folder does not reach other clients of NFS. The file is there only while the
// lock is held. One that a killed process left is not locked, and is taken over.
class LockFile {
 public:
  // Both refuse a path that cannot be written. The first gives nothing if another holds the lock, and the second waits.
  static std::optional<LockFile> try_take(const std::filesystem::path& path);
  static LockFile take(const std::filesystem::path& path);

  LockFile(LockFile&&) noexcept = default;
  LockFile& operator=(LockFile&&) noexcept = default;
  ~LockFile();

 private:
  explicit LockFile(File file) : file_(std::move(file)) {}

  File file_;
};

}  // namespace spillway

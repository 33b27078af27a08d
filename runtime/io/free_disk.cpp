#include "runtime/io/free_disk.h"

#include <system_error>

namespace spillway {

namespace fs = std::filesystem;

fs::path nearest_existing(const fs::path& path) {
  std::error_code absent;
  fs::path existing = fs::absolute(path, absent);
  while (!fs::exists(existing, absent) && existing.has_relative_path()) existing = existing.parent_path();
  return existing;
}

std::optional<int64_t> free_disk_bytes(const fs::path& path) {
  std::error_code error;
  const fs::space_info space = fs::space(nearest_existing(path), error);
  // Some network file systems report no size at all, and some sandboxes the largest that there is.
  if (error || space.capacity == 0 || space.available > uint64_t{1} << 62) return std::nullopt;
  return static_cast<int64_t>(space.available);
}

}  // namespace spillway

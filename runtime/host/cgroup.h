#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <vector>

namespace spillway {

struct CgroupMemoryLimit {
  int64_t limit = 0;
  int64_t used = 0;  // Without the page cache, which the kernel gives up when the limit is reached.
  std::filesystem::path file;
};

// The limits of this process's cgroup and of those above it, v1 and v2. `root` stands for "/".
std::vector<CgroupMemoryLimit> cgroup_memory_limits(const std::filesystem::path& root = "/");

// The tightest CPU quota of the same cgroups, in CPUs and rounded up.
std::optional<int> cgroup_cpu_quota(const std::filesystem::path& root = "/");

}  // namespace spillway

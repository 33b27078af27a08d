#include <sys/resource.h>

#include <algorithm>

#include "runtime/base/error.h"
#include "runtime/base/units.h"
#include "runtime/host/cgroup.h"
#include "runtime/host/files.h"
#include "runtime/host/host.h"

namespace spillway {
namespace {

int64_t free_bytes(const std::filesystem::path& meminfo) {
  if (const auto available = read_entry(meminfo, "MemAvailable")) return *available;
  const auto unused = read_entry(meminfo, "MemFree");
  if (!unused) fail("cannot read the free memory from {}; mount /proc", meminfo.string());
  return *unused + read_entry(meminfo, "Active(file)").value_or(0) + read_entry(meminfo, "Inactive(file)").value_or(0);
}

}  // namespace

HostMemoryLimit host_memory_limit(const std::filesystem::path& root) {
  HostMemoryLimit least{free_bytes(root / "proc/meminfo"), "free memory"};
  for (const auto& [limit, used, file] : cgroup_memory_limits(root)) {
    const int64_t room = std::max<int64_t>(limit - used, 0);
    if (room < least.available) {
      least = {room, fmt::format("the cgroup limit of {} ({})", format_bytes(limit), file.string())};
    }
  }
  return least;
}

int64_t resident_bytes() { return read_entry("/proc/self/status", "VmRSS").value_or(0); }

int64_t peak_resident_bytes() {
  if (const auto peak = read_entry("/proc/self/status", "VmHWM")) return *peak;
  // Some sandboxes lack the entry. getrusage comes second because it inherits the peak of whoever started us.
  rusage usage{};
  getrusage(RUSAGE_SELF, &usage);
  return std::max<int64_t>(usage.ru_maxrss * kKiB, resident_bytes());
}

}  // namespace spillway

#include "runtime/host/gpu_memory.h"

#include <fmt/core.h>

#include <algorithm>
#include <cstdlib>

#include "runtime/base/units.h"
#include "runtime/host/files.h"

namespace spillway {
namespace {

namespace fs = std::filesystem;

constexpr const char* kNodes = "sys/devices/system/node";

// The lines are like "Node 1 MemFree: 4096 kB".
int64_t available_on(const fs::path& node) {
  int64_t bytes = 0;
  for (const std::string& line : read_lines(node / "meminfo")) {
    const std::vector<std::string> fields = split_fields(line, " \t:");
    if (fields.size() > 3 && (fields[2] == "MemFree" || fields[2] == "Active(file)" || fields[2] == "Inactive(file)"))
      bytes += std::strtoll(fields[3].c_str(), nullptr, 10) * kKiB;
  }
  return bytes;
}

}  // namespace

int64_t available_gpu_bytes(const GpuMemoryFigures& gpu, const fs::path& root) {
  int64_t with_cache = 0;
  if (gpu.kind == GpuMemory::kHosts) with_cache = host_memory_limit(root).available;
  if (gpu.kind == GpuMemory::kNumaNode) {
    // The driver does not have the kernel drop the last few hundredths.
    with_cache = available_on(root / kNodes / fmt::format("node{}", gpu.numa_node)) - gpu.total_bytes / 20;
  }
  return std::min(gpu.total_bytes, std::max(gpu.free_bytes, with_cache));
}

HostMemoryLimit host_memory_beside(GpuMemory kind, const fs::path& root) {
  HostMemoryLimit limit = host_memory_limit(root);
  if (kind != GpuMemory::kNumaNode) return limit;
  int64_t near_cpus = 0;
  std::error_code hidden;
  for (const fs::directory_entry& node : fs::directory_iterator(root / kNodes, hidden)) {
    const std::vector<std::string> cpus = read_lines(node.path() / "cpulist");
    if (!cpus.empty() && !cpus.front().empty()) near_cpus += available_on(node.path());
  }
  if (near_cpus > 0 && near_cpus < limit.available) limit = {near_cpus, "the free memory outside the GPUs"};
  return limit;
}

}  // namespace spillway

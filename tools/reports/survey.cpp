#include "tools/reports/survey.h"

#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>

#include "chunks/tiers/pinned_pool.h"
#include "optim/data/python.h"
#include "optim/session/disk_probe.h"
#include "optim/session/machine_profile.h"
#include "runtime/base/stopwatch.h"
#include "runtime/base/units.h"
#include "runtime/host/cache_folder.h"
#include "runtime/host/files.h"
#include "runtime/host/gpu_memory.h"
#include "runtime/io/free_disk.h"
#include "runtime/io/spill_file.h"

namespace spillway {
namespace {

namespace fs = std::filesystem;

std::string first_line(const fs::path& file) {
  const std::vector<std::string> lines = read_lines(file);
  return lines.empty() ? "" : lines.front();
}

// The folder need not exist yet.
Disk disk_of(const fs::path& folder) {
  std::error_code error;
  const fs::path whole = fs::absolute(folder, error).lexically_normal();
  return {whole, free_disk_bytes(whole)};
}

// Pinned pages cannot be swapped or reclaimed, so the test stays well below what is free.
int64_t bytes_to_pin(std::optional<int64_t> asked, const HostMemoryLimit& memory) {
  if (asked > memory.available / 10 * 9) {
    refuse("--pin {} would endanger the machine: {} is available, set by {}. Ask for at most nine tenths of that",
           format_bytes(*asked), format_bytes(memory.available), memory.source);
  }
  return asked.value_or(std::min(4 * kGiB, memory.available / 4));
}

}  // namespace

HostFacts read_host_facts(const fs::path& root) {
  HostFacts facts{.total_bytes = read_entry(root / "proc/meminfo", "MemTotal").value_or(0),
                  .memory = host_memory_limit(root)};
  for (const std::string& line : read_lines(root / "proc/cpuinfo")) {
    if (const size_t colon = line.find(": "); line.starts_with("model name") && colon != std::string::npos) {
      facts.processor = line.substr(colon + 2);
    }
  }
  for (const CgroupMemoryLimit& limit : cgroup_memory_limits(root)) {
    if (!facts.cgroup || limit.limit < facts.cgroup->limit) facts.cgroup = limit;
  }
  for (const std::string& mode : split_fields(first_line(root / "sys/kernel/mm/transparent_hugepage/enabled"))) {
    if (mode.starts_with('[') && mode.ends_with(']')) facts.huge_pages = mode.substr(1, mode.size() - 2);
  }
  return facts;
}

std::optional<PciLink> read_pci_link(std::string pci_bus_id, const fs::path& root) {
  // CUDA writes the address in capitals.
  for (char& letter : pci_bus_id) letter = static_cast<char>(std::tolower(static_cast<unsigned char>(letter)));
  const fs::path device = root / "sys/bus/pci/devices" / pci_bus_id;
  const int64_t lanes = read_number(device / "current_link_width").value_or(0);
  if (lanes <= 0) return std::nullopt;
  // An idle GPU lowers its link's speed, so only the highest says anything.
  return PciLink{first_line(device / "max_link_speed"), lanes, read_number(device / "max_link_width").value_or(lanes),
                 read_number(device / "numa_node").value_or(-1)};
}

Pinning try_pinning(Backend& backend, int64_t bytes) {
  const Stopwatch watch;
  const PinnedPool pool(backend, bytes, {});
  return {bytes, pool.pinned_bytes(), watch.seconds(), pool.refusal()};
}

Survey survey_machine(Backend& backend, const SurveyOptions& options, const Notify& notify) {
  const Topology topology(backend.device().pci_bus_id);
  Survey survey{.gpus = list_gpus(),
                .why_no_gpu = why_no_gpu(),
                .host = read_host_facts(),
                .topology = topology.describe(),
                .cpus = topology.cpus(),
                .installed_cpus = static_cast<int>(sysconf(_SC_NPROCESSORS_ONLN)),
                .vector_unit = widest_vector_unit(),
                .disks = {disk_of(options.out)}};
  survey.host.memory = host_memory_beside(backend.device().memory);
  const int64_t to_pin = bytes_to_pin(options.pin_bytes, survey.host.memory);
  for (const DeviceInfo& gpu : survey.gpus.devices) survey.links.push_back(read_pci_link(gpu.pci_bus_id));
  if (!cache_folder().empty()) survey.disks.push_back(disk_of(cache_folder()));
  if (rlimit limit{}; getrlimit(RLIMIT_MEMLOCK, &limit) == 0 && limit.rlim_cur != RLIM_INFINITY) {
    survey.lock_limit = static_cast<int64_t>(limit.rlim_cur);
  }
  survey.drives_display = backend.device().drives_display;
  notify("Measuring. Other work on the machine lowers the rates.");
  survey.machine = this_machine(backend, *make_lone_world(), Probing::kAlways, notify);
  if (const fs::path& folder = options.offload_dir; !folder.empty()) {
    const DiskInfo disk = examine_disk(folder);
    survey.offload = {folder, disk.is_memory, SpillFile(folder, kDiskBlock).is_direct()};
    survey.machine.disk_bytes = disk.free_bytes;
    survey.machine.rates.disk = rates_of_disk(folder, Probing::kAlways, notify);
  }
  if (backend.device().is_gpu) survey.pinning = try_pinning(backend, to_pin);
  try {
    survey.python = data::describe_python();
    survey.has_python = true;
  } catch (const Error& error) {
    survey.python = error.what();
  }
  return survey;
}

}  // namespace spillway

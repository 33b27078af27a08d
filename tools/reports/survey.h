#pragma once

// What `spillway doctor` finds out. Whatever a sandbox hides stays empty.

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "optim/update/update.h"
#include "placement/cost/machine.h"
#include "runtime/base/error.h"
#include "runtime/host/cgroup.h"
#include "runtime/host/host.h"
#include "tools/reports/gpu_list.h"

namespace spillway {

struct PciLink {
  std::string speed;  // "32.0 GT/s PCIe".
  int64_t lanes = 0;
  int64_t most_lanes = 0;
  int64_t numa_node = -1;
};

// What the kernel says of the host.
struct HostFacts {
  std::string processor;
  int64_t total_bytes = 0;
  HostMemoryLimit memory;
  std::optional<CgroupMemoryLimit> cgroup;  // The tightest.
  std::string huge_pages;                   // "always", "madvise" or "never".
};

struct Pinning {
  int64_t tried = 0;
  int64_t pinned = 0;
  double seconds = 0;   // To map, touch and pin it.
  std::string refusal;  // The system's reason for no more.
};

struct Disk {
  std::filesystem::path folder;
  std::optional<int64_t> free_bytes;
};

struct OffloadDisk {
  std::filesystem::path folder;
  bool is_memory = false;
  bool is_direct = true;
};

struct Survey {
  GpuList gpus;
  std::vector<std::optional<PciLink>> links;  // For each GPU.
  std::string why_no_gpu;
  HostFacts host;
  std::string topology;
  int cpus = 0;
  int installed_cpus = 0;
  VectorUnit vector_unit = VectorUnit::kPortable;
  std::optional<Pinning> pinning;     // Only a GPU needs any.
  std::optional<int64_t> lock_limit;  // `ulimit -l`, if there is one.
  std::vector<Disk> disks;            // The run's first.
  std::string python;                 // Its versions, or what is wrong with it.
  bool has_python = false;
  Machine machine;  // With measured rates.
  std::optional<OffloadDisk> offload;
  bool drives_display = false;
};

struct SurveyOptions {
  std::filesystem::path out = ".";
  std::optional<int64_t> pin_bytes;   // By default a quarter of the free memory, and at most 4 GiB.
  std::filesystem::path offload_dir;  // A disk to measure.
};

// Takes a few seconds, and refreshes the cached rates.
Survey survey_machine(Backend& backend, const SurveyOptions& options, const Notify& notify);

// `root` stands for "/".
HostFacts read_host_facts(const std::filesystem::path& root = "/");
std::optional<PciLink> read_pci_link(std::string pci_bus_id, const std::filesystem::path& root = "/");

// Pins as much of `bytes` as a run would, and gives it back.
Pinning try_pinning(Backend& backend, int64_t bytes);

// What would make runs on this machine faster or possible, the gravest first.
std::vector<std::string> advice_for(const Survey& survey);

std::string survey_text(const Survey& survey);

}  // namespace spillway

#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "runtime/host/shared_library.h"

namespace spillway {

// The bytes that each process holds of a GPU, by the id that the driver knows it by.
using GpuProcesses = std::map<unsigned, int64_t>;

// How a GPU is doing at one moment. What the driver does not tell is 0.
struct GpuCondition {
  uint64_t clock_limits = 0;  // NVML's bits for what holds the clock down.
  unsigned megahertz = 0;
  unsigned most_megahertz = 0;
  unsigned celsius = 0;
  unsigned milliwatts_allowed = 0;
  unsigned usual_milliwatts = 0;
  unsigned lanes = 0;
  unsigned most_lanes = 0;
  int processes = 0;
};

// One GPU as the driver's management library sees it. Where that is missing or declines, every answer is empty.
class Nvml {
 public:
  explicit Nvml(const std::string& pci_bus_id);
  ~Nvml();
  Nvml(const Nvml&) = delete;
  Nvml& operator=(const Nvml&) = delete;

  GpuProcesses processes() const;
  GpuCondition condition() const;
  bool drives_display() const;

 private:
  template <class... Arguments>
  bool call(const char* name, Arguments... arguments) const;
  template <class... Arguments>
  unsigned number(const char* name, Arguments... arguments) const;

  std::optional<SharedLibrary> library_;
  bool started_ = false;
  void* device_ = nullptr;
};

// In a container the driver's ids are the host's, so a process finds its own by taking some memory and seeing whose
// count follows. `list_holding` gives the list while this process holds that many bytes more than otherwise.
std::optional<unsigned> find_own_process(const std::function<GpuProcesses(int64_t bytes)>& list_holding);

// What keeps such a GPU from its usual speed, each as a clause. `own_processes` of those on it belong to this job.
std::vector<std::string> causes_of_slowness(const GpuCondition& gpu, int own_processes);

}  // namespace spillway

#include "runtime/host/nvml.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <random>

#include "runtime/base/error.h"
#include "runtime/base/units.h"

namespace spillway {
namespace {

// The few parts of nvml.h that are needed, since the CUDA Toolkit is often installed without it.
struct ProcessInfo {
  unsigned id;
  uint64_t bytes;  // All ones where the system does not say, as under WSL.
  unsigned gpu_instance;
  unsigned compute_instance;
};
constexpr int kMultiprocessorClock = 1;
constexpr int kCoreSensor = 0;
constexpr uint64_t kPowerCap = 0x4;

constexpr std::array<std::pair<uint64_t, const char*>, 6> kClockLimits = {{
    {0x2, "a clock setting (see `nvidia-smi -q -d CLOCK`)"},
    {kPowerCap, "its power limit"},
    {0x8, "the hardware's own protection"},
    {0x20 | 0x40, "heat"},
    {0x80, "the power supply's brake"},
    {0x10 | 0x100, "the clock of a display or of another GPU"},
}};

std::optional<std::string> clock_cause(const GpuCondition& gpu) {
  std::vector<std::string> limits;
  for (const auto& [bits, name] : kClockLimits) {
    if ((gpu.clock_limits & bits) != 0) limits.emplace_back(name);
  }
  // A healthy card at work sits at its power limit, at some two thirds of its highest clock.
  if (gpu.megahertz == 0 || 5 * gpu.megahertz >= 3 * gpu.most_megahertz) return std::nullopt;
  std::string text = fmt::format("the GPU runs at {} of {} MHz", gpu.megahertz, gpu.most_megahertz);
  if (gpu.celsius > 0) text += fmt::format(" and {} C", gpu.celsius);
  return limits.empty() ? text : fmt::format("{}, held down by {}", text, fmt::join(limits, " and "));
}

}  // namespace

template <class... Arguments>
bool Nvml::call(const char* name, Arguments... arguments) const {
  try {
    return library_ && library_->find<int(Arguments...)>(name)(arguments...) == 0;
  } catch (const Refusal&) {
    return false;  // This driver has no such function.
  }
}

template <class... Arguments>
unsigned Nvml::number(const char* name, Arguments... arguments) const {
  unsigned value = 0;
  return device_ != nullptr && call(name, device_, arguments..., &value) ? value : 0;
}

Nvml::Nvml(const std::string& pci_bus_id) {
  try {
    const std::filesystem::path name = "libnvidia-ml.so.1";
    library_.emplace(std::span(&name, 1), "");
  } catch (const Refusal&) {
    return;
  }
  started_ = call("nvmlInit_v2");
  if (!started_ || !call("nvmlDeviceGetHandleByPciBusId_v2", pci_bus_id.c_str(), &device_)) device_ = nullptr;
}

Nvml::~Nvml() {
  if (started_) call("nvmlShutdown");
}

GpuProcesses Nvml::processes() const {
  unsigned count = 512;
  std::vector<ProcessInfo> list(2 * count);  // Some drivers of the 535 series write longer entries.
  if (device_ == nullptr || !call("nvmlDeviceGetComputeRunningProcesses_v3", device_, &count, list.data())) return {};
  GpuProcesses processes;
  for (const ProcessInfo& process : std::span(list).first(count)) {
    processes[process.id] = process.bytes == UINT64_MAX ? 0 : static_cast<int64_t>(process.bytes);
  }
  return processes;
}

GpuCondition Nvml::condition() const {
  GpuCondition gpu{.megahertz = number("nvmlDeviceGetClockInfo", kMultiprocessorClock),
                   .most_megahertz = number("nvmlDeviceGetMaxClockInfo", kMultiprocessorClock),
                   .celsius = number("nvmlDeviceGetTemperature", kCoreSensor),
                   .milliwatts_allowed = number("nvmlDeviceGetEnforcedPowerLimit"),
                   .usual_milliwatts = number("nvmlDeviceGetPowerManagementDefaultLimit"),
                   .lanes = number("nvmlDeviceGetCurrPcieLinkWidth"),
                   .most_lanes = number("nvmlDeviceGetMaxPcieLinkWidth"),
                   .processes = static_cast<int>(processes().size())};
  for (const char* name : {"nvmlDeviceGetCurrentClocksEventReasons", "nvmlDeviceGetCurrentClocksThrottleReasons"}) {
    if (device_ == nullptr || call(name, device_, &gpu.clock_limits)) break;
  }
  return gpu;
}

bool Nvml::drives_display() const { return number("nvmlDeviceGetDisplayActive") != 0; }

std::optional<unsigned> find_own_process(const std::function<GpuProcesses(int64_t bytes)>& list_holding) {
  constexpr int kTries = 8;
  constexpr int64_t kPage = 2 * kMiB;
  std::random_device random;  // Runs that start together must not all take the same.
  for (int attempt = 0; attempt < kTries; ++attempt) {
    const int64_t bytes = kPage * (8 + random() % 32);
    GpuProcesses before = list_holding(0);
    const GpuProcesses during = list_holding(bytes);
    GpuProcesses after = list_holding(0);
    const auto is_that = [&](int64_t change) { return change >= bytes && change <= bytes + kPage; };  // A page table.
    std::vector<unsigned> followed;
    for (const auto& [id, held] : during) {
      if (is_that(held - before[id]) && is_that(held - after[id])) followed.push_back(id);
    }
    if (followed.size() == 1) return followed.front();
  }
  return std::nullopt;
}

std::vector<std::string> causes_of_slowness(const GpuCondition& gpu, int own_processes) {
  std::vector<std::string> causes;
  if (const std::optional<std::string> clock = clock_cause(gpu)) causes.push_back(*clock);
  if ((gpu.clock_limits & kPowerCap) != 0 && gpu.milliwatts_allowed < gpu.usual_milliwatts) {
    causes.push_back(fmt::format("the GPU's power is limited to {} of {} W", gpu.milliwatts_allowed / 1000,
                                 gpu.usual_milliwatts / 1000));
  }
  if (const int others = gpu.processes - own_processes; others > 0) {
    causes.push_back(fmt::format("{} other process{} the GPU", others, others == 1 ? " uses" : "es use"));
  }
  if (gpu.lanes > 0 && gpu.lanes < gpu.most_lanes) {
    causes.push_back(fmt::format("the GPU has {} of its {} PCIe lanes", gpu.lanes, gpu.most_lanes));
  }
  return causes;
}

}  // namespace spillway

#include "optim/session/machine_profile.h"
#include "runtime/base/units.h"
#include "tools/reports/survey.h"

namespace spillway {
namespace {

// Weights, gradients, master weights and AdamW's moments. On the CPU all of them are fp32.
int64_t bytes_a_parameter(const Machine& machine) { return machine.has_gpu ? 14 : 16; }

void advise_on_gpu(const Survey& survey, std::vector<std::string>& advice) {
  const Machine& machine = survey.machine;
  if (!survey.why_no_gpu.empty()) {
    advice.push_back(
        fmt::format("Runs will use the CPU, since {}. `spillway plan --machine h100` still shows what a GPU would do.",
                    survey.why_no_gpu));
  }
  if (!machine.has_gpu || survey.gpus.devices.empty()) return;
  if (survey.drives_display) {
    advice.push_back(fmt::format("The GPU drives a display, so plans leave it {}. --gpu-memory may take that too.",
                                 format_bytes(kDisplayBytes)));
  }
  const int64_t taken =
      survey.gpus.devices.front().total_bytes - machine.device_bytes - (survey.drives_display ? kDisplayBytes : 0);
  if (machine.shares_memory) {
    advice.emplace_back("The GPU and the host have one memory, so offloading from one to the other gains no room.");
  } else if (taken > kGiB) {
    advice.push_back(
        fmt::format("Other processes hold {} of the GPU's memory; `nvidia-smi` lists them.", format_bytes(taken)));
  }
  if (survey.pinning && survey.pinning->pinned < survey.pinning->tried) {
    advice.push_back(
        fmt::format("Not all of {} could be pinned, so large runs will copy through a slower staging ring. Raise "
                    "`ulimit -l`; in Docker, with --ulimit memlock=-1.",
                    format_bytes(survey.pinning->tried)));
  }
  for (size_t gpu = 0; gpu < survey.links.size(); ++gpu) {
    if (const std::optional<PciLink>& link = survey.links[gpu]; link && link->lanes < link->most_lanes) {
      advice.push_back(fmt::format("GPU {} uses {} of its {} PCIe lanes, which slows every copy; try a wider slot.",
                                   gpu, link->lanes, link->most_lanes));
    }
  }
  constexpr double kSlowLink = 15e9;  // Sixteen lanes of PCIe 3 reach about 12 GB/s, and of PCIe 4 about 25.
  if (machine.rates.upload_bytes < kSlowLink) {
    advice.push_back(
        fmt::format("The link carries only {:.1f} GB/s. A larger --batch gives copies more work to hide behind.",
                    machine.rates.upload_bytes / 1e9));
  }
}

void advise_on_host(const Survey& survey, std::vector<std::string>& advice) {
  const HostFacts& host = survey.host;
  if (host.cgroup && host.cgroup->limit < host.total_bytes / 10 * 9) {
    advice.push_back(fmt::format(
        "The cgroup allows {} of the machine's {}. For larger models, raise the memory of the container or the job.",
        format_bytes(host.cgroup->limit), format_bytes(host.total_bytes)));
  }
  constexpr int kEnoughCpus = 16;
  if (survey.cpus < std::min(survey.installed_cpus, kEnoughCpus)) {
    advice.push_back(fmt::format(
        "Only {} of {} CPUs may be used. The CPU's update gains from more: widen the affinity mask or the CPU quota.",
        survey.cpus, survey.installed_cpus));
  }
  if (survey.vector_unit == VectorUnit::kPortable) {
    advice.emplace_back("The processor has no AVX2, so its update is slow. A virtual machine may be hiding it.");
  }
  if (host.huge_pages == "never") {
    advice.emplace_back(
        "Huge pages are off, which slows the start of a run. Write madvise to "
        "/sys/kernel/mm/transparent_hugepage/enabled.");
  }
}

void advise_on_size(const Survey& survey, std::vector<std::string>& advice) {
  const Machine& machine = survey.machine;
  const int64_t memory = machine.host_bytes - host_reserve(machine) +
                         (machine.has_one_memory() ? 0 : machine.device_bytes) -
                         device_reserve(machine, machine.host_bytes);
  const int64_t parameters = std::max<int64_t>(memory, 0) / bytes_a_parameter(machine);
  constexpr int64_t kCheckpointBytes = 12;  // A parameter: the master weight and two moments.
  if (const Disk& disk = survey.disks.front(); disk.free_bytes && *disk.free_bytes < kCheckpointBytes * parameters) {
    advice.push_back(fmt::format(
        "The disk of {} has room for one checkpoint of {:.1f} billion parameters, fewer than the memory holds. For "
        "more, put --out on another.",
        disk.folder.string(), static_cast<double>(*disk.free_bytes) / kCheckpointBytes / 1e9));
  }
  advice.push_back(fmt::format(
      "At {} bytes a parameter with AdamW, the memory holds the state of up to {:.1f} billion, less the room for "
      "activations. `spillway plan --model NAME` is exact.",
      bytes_a_parameter(machine), static_cast<double>(parameters) / 1e9));
}

}  // namespace

std::vector<std::string> advice_for(const Survey& survey) {
  std::vector<std::string> advice;
  advise_on_gpu(survey, advice);
  if (!survey.has_python) {
    advice.emplace_back(
        "Until Python is mended as it says above, only local model folders, rows of input_ids and token files work.");
  }
  advise_on_host(survey, advice);
  advise_on_size(survey, advice);
  return advice;
}

}  // namespace spillway

#include "runtime/base/table.h"
#include "runtime/base/units.h"
#include "tools/reports/survey.h"

namespace spillway {
namespace {

using Rows = std::vector<Cells>;

void add_gpus(const Survey& survey, Rows& rows) {
  if (!survey.why_no_gpu.empty()) rows.push_back({"GPU", "none to use: " + survey.why_no_gpu});
  for (size_t i = 0; i < survey.gpus.devices.size(); ++i) {
    const DeviceInfo& gpu = survey.gpus.devices[i];
    std::string text = fmt::format("{}, {}", gpu.name, format_bytes(gpu.total_bytes));
    if (i == 0 && survey.machine.has_gpu) text += fmt::format(", {} free", format_bytes(survey.machine.device_bytes));
    rows.push_back({fmt::format("GPU {}", i), text});
    text = "at " + gpu.pci_bus_id;
    if (const std::optional<PciLink>& link = survey.links[i]) {
      text += fmt::format(", {} of {} lanes, up to {}", link->lanes, link->most_lanes, link->speed);
      if (link->numa_node >= 0) text += fmt::format(", NUMA node {}", link->numa_node);
    }
    rows.push_back({"", text});
  }
  if (!survey.gpus.versions.empty()) rows.push_back({"Libraries", survey.gpus.versions});
}

std::string pinning_text(const Survey& survey) {
  const std::string limit = "`ulimit -l` is " + (survey.lock_limit ? format_bytes(*survey.lock_limit) : "unlimited");
  if (!survey.pinning) return "not needed without a GPU; " + limit;
  const auto& [tried, pinned, seconds, refusal] = *survey.pinning;
  if (pinned < tried)
    return fmt::format("{} of {} ({}); {}", format_bytes(pinned), format_bytes(tried), refusal, limit);
  return fmt::format("at least {}, which took {} (--pin tries more); {}", format_bytes(pinned), format_seconds(seconds),
                     limit);
}

std::string offload_text(const Survey& survey) {
  if (!survey.offload) return "not measured (--offload-dir)";
  const auto& [folder, is_memory, is_direct] = *survey.offload;
  const DiskRates& rates = survey.machine.rates.disk;
  return fmt::format("{} reads {:.3g} GB/s and writes {:.3g}, or {:.0f}% of each at once{}{}", folder.string(),
                     rates.read_bytes / 1e9, rates.write_bytes / 1e9, 100 * rates.duplex_share,
                     is_memory ? "; it is memory (tmpfs), not a disk" : "", is_direct ? "" : "; no direct I/O");
}

void add_host(const Survey& survey, Rows& rows) {
  const HostFacts& host = survey.host;
  rows.push_back({"Processor", fmt::format("{}; vector unit: {}", host.processor.empty() ? "unnamed" : host.processor,
                                           name_of(survey.vector_unit))});
  rows.push_back({"Topology", survey.topology});
  rows.push_back({"Memory", fmt::format("{} available of {}, set by {}", format_bytes(host.memory.available),
                                        format_bytes(host.total_bytes), host.memory.source)});
  rows.push_back({"Cgroup limit", host.cgroup ? fmt::format("{}, with {} in use ({})", format_bytes(host.cgroup->limit),
                                                            format_bytes(host.cgroup->used), host.cgroup->file.string())
                                              : "none"});
  if (!host.huge_pages.empty()) rows.push_back({"Huge pages", host.huge_pages});
  rows.push_back({"Pinnable", pinning_text(survey)});
  for (const Disk& disk : survey.disks) {
    rows.push_back({&disk == survey.disks.data() ? "Free disk" : "",
                    fmt::format("{} for {}", disk.free_bytes ? format_bytes(*disk.free_bytes) : "an unknown amount",
                                disk.folder.string())});
  }
  rows.push_back({"Offload disk", offload_text(survey)});
  rows.push_back({"Python", survey.python});
}

std::string rates_table(const Machine& machine) {
  struct Line {
    const char* name;
    double Rates::*rate;
    double unit;
    const char* unit_name;
  };
  constexpr std::array<Line, 12> kLines = {{
      {"16-bit products", &Rates::product_flops, 1e12, "TFLOP/s"},
      {"fp32 products", &Rates::fp32_product_flops, 1e12, "TFLOP/s"},
      {"attention", &Rates::attention_flops, 1e12, "TFLOP/s"},
      {"device memory", &Rates::device_bytes, 1e9, "GB/s"},
      {"a launch", &Rates::launch_seconds, 1e-6, "us"},
      {"upload", &Rates::upload_bytes, 1e9, "GB/s"},
      {"download", &Rates::download_bytes, 1e9, "GB/s"},
      {"both at once, each", &Rates::duplex_bytes, 1e9, "GB/s"},
      {"  beside the CPU's update", &Rates::contended_duplex_bytes, 1e9, "GB/s"},
      {"the CPU's update", &Rates::host_update_bytes, 1e9, "GB/s"},
      {"  beside both copies", &Rates::contended_update_bytes, 1e9, "GB/s"},
      {"  with int8 moments", &Rates::host_coded_elements, 1e9, "G parameters/s"},
  }};
  const auto figure = [](const Rates& rates, const Line& line) { return format_rate(rates.*line.rate / line.unit); };
  const Rates reference = reference_machine().rates;
  Rows rows = {{"", "", "here", "reference H100"}};
  for (const Line& line : kLines) {
    rows.push_back({line.name, line.unit_name, figure(machine.rates, line), figure(reference, line)});
  }
  return format_table(rows, 2);
}

std::string bullet(std::string_view text) {
  constexpr size_t kWidth = 100;
  std::string lines = "  - ";
  while (text.size() > kWidth) {
    const size_t space = text.rfind(' ', kWidth);
    if (space == std::string_view::npos) break;
    lines += fmt::format("{}\n    ", text.substr(0, space));
    text.remove_prefix(space + 1);
  }
  return fmt::format("{}{}\n", lines, text);
}

}  // namespace

std::string survey_text(const Survey& survey) {
  Rows rows;
  add_gpus(survey, rows);
  add_host(survey, rows);
  std::string text = fmt::format("Machine\n{}\nMeasured rates of {}\n{}\nAdvice\n", format_table(rows, 2),
                                 survey.machine.has_gpu ? "GPU 0" : "the CPU backend", rates_table(survey.machine));
  for (const std::string& advice : advice_for(survey)) text += bullet(advice);
  return text;
}

}  // namespace spillway

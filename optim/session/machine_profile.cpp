#include "optim/session/machine_profile.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "optim/session/probe.h"
#include "placement/cost/cards.h"
#include "placement/cost/rank_share.h"
#include "runtime/base/units.h"
#include "runtime/host/cache_folder.h"
#include "runtime/host/gpu_memory.h"
#include "runtime/io/json.h"
#include "runtime/io/replace.h"
#include "runtime/ranks/together.h"

namespace spillway {
namespace {

constexpr int kProfileVersion = 2;

constexpr std::array<std::pair<const char*, double Rates::*>, 12> kRates = {{
    {"product_flops", &Rates::product_flops},
    {"fp32_product_flops", &Rates::fp32_product_flops},
    {"attention_flops", &Rates::attention_flops},
    {"device_bytes", &Rates::device_bytes},
    {"launch_seconds", &Rates::launch_seconds},
    {"upload_bytes", &Rates::upload_bytes},
    {"download_bytes", &Rates::download_bytes},
    {"duplex_bytes", &Rates::duplex_bytes},
    {"host_update_bytes", &Rates::host_update_bytes},
    {"host_coded_elements", &Rates::host_coded_elements},
    {"contended_update_bytes", &Rates::contended_update_bytes},
    {"contended_duplex_bytes", &Rates::contended_duplex_bytes},
}};

std::filesystem::path cache_file(const DeviceInfo& device, int cpus, int ranks) {
  if (cache_folder().empty()) return {};
  std::string name = fmt::format("{} {} {} {} {}", device.name, device.pci_bus_id, cpus, name_of(widest_vector_unit()),
                                 SPILLWAY_VERSION);
  if (ranks > 1) name += fmt::format(" one of {}", ranks);
  std::ranges::replace_if(
      name, [](unsigned char letter) { return std::isalnum(letter) == 0; }, '-');
  return cache_folder() / "machines" / (name + ".json");
}

std::optional<Rates> cached_rates(const std::filesystem::path& file) {
  try {
    return read_machine_profile(file.string()).rates;
  } catch (const Error&) {
    return std::nullopt;  // Missing or damaged: it is measured again.
  }
}

nlohmann::ordered_json json_of(const DiskRates& rates) {
  return {{"read_bytes", rates.read_bytes}, {"write_bytes", rates.write_bytes}, {"duplex_share", rates.duplex_share}};
}

}  // namespace

std::string disk_rates_text(const DiskRates& rates) { return json_of(rates).dump(2) + "\n"; }

DiskRates read_disk_rates(const Json& json) {
  DiskRates rates{json["read_bytes"].positive(), json["write_bytes"].positive()};
  if (json["duplex_share"].is_set()) rates.duplex_share = json["duplex_share"].positive();
  if (rates.duplex_share > 1) json["duplex_share"].reject("a share is at most 1");
  return rates;
}

std::string machine_profile_text(const Machine& machine) {
  nlohmann::ordered_json json = {{"version", kProfileVersion},
                                 {"name", machine.name},
                                 {"has_gpu", machine.has_gpu},
                                 {"device_bytes", machine.device_bytes},
                                 {"host_bytes", machine.host_bytes}};
  for (const auto& [name, rate] : kRates) json["rates"][name] = machine.rates.*rate;
  if (machine.rates.fp8_speedup != Rates{}.fp8_speedup) json["rates"]["fp8_speedup"] = machine.rates.fp8_speedup;
  if (machine.shares_memory) json["shares_memory"] = true;
  if (machine.rates.weights_only_speedup != 1)
    json["rates"]["weights_only_speedup"] = machine.rates.weights_only_speedup;
  if (const Abilities gpu = machine.abilities(); gpu.is_gpu()) {
    json["abilities"] = {{"compute_capability", gpu.compute_capability},
                         {"cudnn_version", gpu.cudnn_version},
                         {"has_cutlass", gpu.has_cutlass}};
  }
  if (machine.disk_bytes > 0) {
    json["disk"] = json_of(machine.rates.disk);
    if (machine.disk_bytes != INT64_MAX) json["disk"]["free_bytes"] = machine.disk_bytes;
  }
  return json.dump(2) + "\n";
}

Machine read_machine_profile(const std::string& file_or_name) {
  if (const std::optional<Machine> named = machine_named(file_or_name)) return *named;
  if (std::error_code absent; !std::filesystem::exists(file_or_name, absent)) {
    refuse("--machine {} is neither a file from `spillway doctor --save` nor one of {}", file_or_name, machine_names());
  }
  const Json json = Json::read(file_or_name);
  if (json["version"].integer(0, INT64_MAX) != kProfileVersion) {
    json["version"].reject(fmt::format(
        "this program reads version {}, so save the profile again with its `spillway doctor --save`", kProfileVersion));
  }
  constexpr int64_t kMostBytes = int64_t{1} << 60;
  Machine machine{json["name"].text(), json["has_gpu"].boolean(), json["device_bytes"].integer(1, kMostBytes),
                  json["host_bytes"].integer(1, kMostBytes)};
  for (const auto& [name, rate] : kRates) machine.rates.*rate = json["rates"][name].positive();
  if (const Json speedup = json["rates"]["fp8_speedup"]; speedup.is_set())
    machine.rates.fp8_speedup = speedup.positive();
  if (const Json gpu = json["abilities"]; gpu.is_set() && machine.has_gpu) {
    machine.found_abilities = {static_cast<int>(gpu["compute_capability"].integer(80, 999)),
                               static_cast<int>(gpu["cudnn_version"].integer(0, INT32_MAX)),
                               gpu["has_cutlass"].boolean()};
  }
  if (const Json speedup = json["rates"]["weights_only_speedup"]; speedup.is_set())
    machine.rates.weights_only_speedup = speedup.positive();
  if (const Json disk = json["disk"]; disk.is_set()) {
    machine.rates.disk = read_disk_rates(disk);
    machine.disk_bytes = disk["free_bytes"].is_set() ? disk["free_bytes"].integer(1, INT64_MAX) : INT64_MAX;
  }
  machine.shares_memory = json["shares_memory"].is_set() && json["shares_memory"].boolean();
  // No probe measures these, so only a profile that was written by hand has them.
  const Json rates = json["rates"];
  if (rates["near_rank_bytes"].is_set()) machine.rates.near_rank_bytes = rates["near_rank_bytes"].positive();
  if (rates["far_rank_bytes"].is_set()) machine.rates.far_rank_bytes = rates["far_rank_bytes"].positive();
  if (json["ranks_a_machine"].is_set()) {
    machine.rates.ranks_a_machine = static_cast<int>(json["ranks_a_machine"].integer(1, INT32_MAX));
  }
  return machine;
}

std::vector<Option> machine_options(Settings& settings, const std::string& purpose) {
  return {
      option::text("--machine", "FILE|CARD", settings.machine,
                   fmt::format("{} a profile from `spillway doctor`, or one of {}", purpose, machine_names())),
      option::size("--machine-memory", settings.machine_memory,
                   "The host memory of that machine, which its ranks share (the profile's; 120GiB for most cards)")};
}

Machine typical_machine(const DeviceInfo& device, int64_t host_bytes, int cpus, bool spare_display) {
  Machine machine = device.is_gpu ? reference_machine() : cpu_machine(cpus, host_bytes);
  machine.name = device.name;
  machine.found_abilities = device.abilities;
  machine.shares_memory = device.memory == GpuMemory::kHosts;
  machine.host_bytes = host_bytes;
  machine.device_bytes = device.is_gpu ? device.usable_bytes : host_bytes;
  if (machine.shares_memory) machine.device_bytes = std::min(machine.device_bytes, host_bytes);
  if (device.drives_display && spare_display) machine.device_bytes -= std::min(kDisplayBytes, machine.device_bytes / 2);
  if (machine.shares_memory) machine.host_bytes = machine.device_bytes;
  return machine;
}

Machine this_machine(Backend& backend, World& world, Probing probing, const Notify& notify, bool spare_display) {
  const DeviceInfo& device = backend.device();
  const int cpus = Topology().cpus();  // A rank has taken its share already.
  const int ranks = world.local_size();
  // The process already holds part of the reserve. A fiftieth is left for page tables and the page cache.
  const int64_t host_bytes = (host_memory_beside(device.memory).available + resident_bytes()) / 50 * 49;
  Machine machine = typical_machine(device, host_bytes, cpus * ranks, spare_display);

  const std::filesystem::path file = cache_file(device, cpus, ranks);
  const std::optional<Rates> cached = probing == Probing::kAlways ? std::nullopt : cached_rates(file);
  const bool has_room = std::min(machine.host_bytes / ranks, machine.device_bytes / world.ranks_on_gpu()) >=
                        (machine.shares_memory ? 2 : 1) * kProbeBytes;
  const bool may_probe = probing == Probing::kAlways || (probing == Probing::kIfNotCached && has_room);
  machine.probed = true;
  if (!on_any_rank(world, !cached)) {
    machine.rates = *cached;
  } else if (on_any_rank(world, !may_probe)) {
    const std::optional<Rates> alone = cached_rates(cache_file(device, cpus * ranks, 1));
    machine.rates = alone.value_or(machine.rates);
    machine.rates = rank_share(machine, ranks).rates;
    machine.probed = alone.has_value();
    if (device.is_gpu && !alone)
      notify("Times are those of the reference machine until `spillway doctor` or a run has measured this one.");
  } else {
    if (probing == Probing::kIfNotCached)
      notify(
          fmt::format("Measuring this machine's rates, once. That briefly takes up to {}.", format_bytes(kProbeBytes)));
    machine.rates = probe_rates(backend, world);
    try {
      std::filesystem::create_directories(file.parent_path());
      replace_file(file, machine_profile_text(machine));
    } catch (const std::runtime_error& error) {
      notify(fmt::format("warning: the measured rates are not cached ({}); set SPILLWAY_CACHE to a writable folder",
                         error.what()));
    }
  }
  return machine;
}

}  // namespace spillway

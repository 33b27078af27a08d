// The part of a blueprint that concerns the disk.

#include "optim/session/blueprint.h"
#include "optim/session/disk_probe.h"
#include "placement/policy/auto_policy.h"
#include "runtime/base/units.h"
#include "runtime/io/spill_file.h"

namespace spillway {

// Any of the disk's flags gives a plan a disk. What they leave open comes from the profile, or from the folder's own.
void Blueprint::choose_disk() {
  const bool has_folder = !options_.offload_dir.empty();
  const bool described = options_.disk_space || options_.disk_read_rate || options_.disk_write_rate;
  if (!has_folder && (purpose_ == Purpose::kRun ? described || options_.offload_disk_frac
                                                : !described && options_.offload_disk_frac)) {
    refuse("--offload-disk-frac and the --disk-* flags need --offload-dir, a folder on that disk");
  }
  if (!has_folder && !described) {
    machine_.disk_bytes = 0;
    return;
  }
  if (options_.disk_space == 0 || options_.disk_read_rate == 0 || options_.disk_write_rate == 0)
    refuse("--disk-space, --disk-read-rate and --disk-write-rate must be above 0");
  DiskRates& rates = machine_.rates.disk;
  if (backend_ && has_folder) {
    const DiskInfo disk = examine_disk(options_.offload_dir);
    machine_.disk_bytes = disk.free_bytes;
    // As with the other rates, a run on the CPU needs them only to order its copies.
    const bool measures = machine_.has_gpu && purpose_ == Purpose::kRun && has_room_to_probe(disk, options_.disk_space);
    if (world_.rank() == 0 && !(options_.disk_read_rate && options_.disk_write_rate)) {
      rates = rates_of_disk(options_.offload_dir, measures ? Probing::kIfNotCached : Probing::kNever, notify_);
    }
  } else if (options_.disk_space || machine_.disk_bytes == 0) {
    machine_.disk_bytes = INT64_MAX;
  }
  if (options_.disk_read_rate) rates.read_bytes = static_cast<double>(*options_.disk_read_rate);
  if (options_.disk_write_rate) rates.write_bytes = static_cast<double>(*options_.disk_write_rate);
}

// A folder that is really memory must not become a way around the host's budget.
void Blueprint::check_disk(const Plan& plan) const {
  const Footprint& used = plan.footprint;
  if (used.disk == 0 || !backend_ || options_.offload_dir.empty() || !examine_disk(options_.offload_dir).is_memory)
    return;
  const std::string fact =
      fmt::format("--offload-dir {} is in memory (tmpfs), so the {} that go there count as host memory",
                  options_.offload_dir.string(), format_bytes(used.disk));
  if (!Footprint{used.device, used.host + used.disk}.fits(budget_))
    refuse("{}, and pass its budget. Give a folder on a real disk", fact);
  notify_("warning: " + fact);
}

std::string Blueprint::disk_offer() const {
  if (budget_.disk > 0) return "";
  int64_t most = 0;
  for (int stage = 0; stage < shape_.pipeline; ++stage) {
    const std::unique_ptr<TrainingStep> step = build_step(options_, stage * (shape_.ranks / shape_.pipeline));
    const std::optional<int64_t> bytes = AutoPolicy(fixed_choices()).enough_disk({*step, machine_, budget_});
    if (!bytes) return "";
    most = std::max(most, *bytes);
  }
  if (most == 0) return "";
  return fmt::format(
      "\nA disk can hold what memory cannot, for the same results in more time: add --offload-dir FOLDER{}, where {} "
      "are free",
      options_.placement == PolicyKind::kStatic ? " in place of the static placement" : "",
      format_bytes(most * host_.ranks));
}

}  // namespace spillway

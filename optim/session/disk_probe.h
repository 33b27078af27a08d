#pragma once

#include <filesystem>
#include <optional>

#include "optim/session/machine_profile.h"
#include "runtime/io/spill_file.h"

namespace spillway {

// Measures the disk under a folder as a run would use it, in about five seconds and at most 8 GiB of writes.
DiskRates probe_disk(const std::filesystem::path& folder);

// Whether a run can do that within its budgets: the probe's file must be on a real disk, and within --disk-space.
bool has_room_to_probe(const DiskInfo& disk, std::optional<int64_t> disk_space);

// Measured rates are cached for each file system. With neither these nor leave to probe, it says so and assumes a
// modest disk.
DiskRates rates_of_disk(const std::filesystem::path& folder, Probing probing, const Notify& notify);

}  // namespace spillway

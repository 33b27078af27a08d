#pragma once

#include <filesystem>

#include "optim/session/machine_profile.h"

namespace spillway {

// Measures the disk under a folder as a run would use it, in about five seconds and at most 8 GiB of writes.
DiskRates probe_disk(const std::filesystem::path& folder);

// Measured rates are cached for each file system. With neither these nor leave to probe, it says so and assumes a
// modest disk.
DiskRates rates_of_disk(const std::filesystem::path& folder, Probing probing, const Notify& notify);

}  // namespace spillway

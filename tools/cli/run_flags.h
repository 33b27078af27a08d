#pragma once

#include "tools/cli/flags.h"
#include "tools/run_options.h"

namespace spillway {

// The flags that train, plan, tune and trace share.
void add_run_flags(Flags& flags, RunOptions& options);

void add_dtype_flag(Flags& flags, const std::string& name, std::optional<DType>& target, const std::string& help);
void add_device_flag(Flags& flags, std::optional<DeviceKind>& target);

}  // namespace spillway

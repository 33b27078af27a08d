#pragma once

#include "optim/session/settings.h"
#include "tools/cli/flags.h"

namespace spillway {

// The flags that train, plan, tune and trace share.
void add_run_flags(Flags& flags, Settings& options);

void add_dtype_flag(Flags& flags, const std::string& name, std::optional<DType>& target, const std::string& help);
void add_device_flag(Flags& flags, std::optional<DeviceKind>& target);

}  // namespace spillway

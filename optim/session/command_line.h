#pragma once

#include <string>
#include <vector>

#include "optim/session/settings.h"

namespace spillway {

// The flags that make these settings, each with its value as a shell wants it: "--batch 4", "--data 'my rows.csv'".
std::vector<std::string> flags_for(Settings settings);

}  // namespace spillway

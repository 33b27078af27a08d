#pragma once

#include "models/model_config.h"
#include "optim/include/spillway/spillway.h"

namespace spillway {

ModelConfig config_of(const OwnModel& model);

}  // namespace spillway

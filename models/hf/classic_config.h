#pragma once

#include "models/families/classic.h"
#include "models/model_config.h"
#include "runtime/io/json.h"

namespace spillway {

// Whether config.json is that of a GPT-2 or a BERT.
bool is_classic(const Json& config);

// For a config that is. A setting that ClassicConfig cannot express is refused by name.
ClassicConfig read_classic_config(const Json& config);
ModelConfig read_classic_model(const Json& config);

}  // namespace spillway

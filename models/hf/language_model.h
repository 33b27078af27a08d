#pragma once

#include "models/hf/model_files.h"

namespace spillway {

// The files of the language model alone, if it lies inside a model that also sees. A model that starts from random
// weights has no tower, so this is what it can honestly be saved as.
ModelFiles language_model_of(ModelFiles files);

}  // namespace spillway

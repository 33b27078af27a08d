#pragma once

#include "runtime/base/random.h"
#include "runtime/base/tensor_source.h"

namespace spillway {

// Codes and scales whose values have a mean of zero and that deviation. The codes are random bytes, which are made as
// fast as memory takes them. A group depends only on the key and on its place, which `first` gives for the first.
void draw_codes(RandomKey key, float deviation, int64_t first, const CodeRun& out);

}  // namespace spillway

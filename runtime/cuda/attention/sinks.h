#pragma once

// Sinks around an attention that knows none. A sink only takes a share of each query's softmax, so the output shrinks
// by that share. Given that output, and statistics that count the sink in, the usual backward pass is right as it is.

#include <cuda_runtime_api.h>

#include "runtime/base/matrix.h"

namespace spillway {

struct Attended {
  Matrix out;
  float* statistics;  // The logarithm of each query's sum of exponentials,
  int64_t run;        // with this many tokens of one head side by side.
  Matrix sinks;
};

// Rewrites the output and the statistics.
void add_sinks(const Attended& attended, cudaStream_t stream);
void write_sink_terms(const Attended& attended, Matrix out_gradient, Matrix terms, cudaStream_t stream);

}  // namespace spillway

#pragma once

#include <functional>

#include "runtime/base/matrix.h"
#include "runtime/kernels/backend.h"

namespace spillway {

// Fills a bf16 matrix on the device with values within 1 of the mean. Zeros would run faster than real data.
Matrix randomise(Stream& stream, Matrix matrix, float mean = 0);

// The mean time of `body`'s work on the stream. One more call comes first, so that the stream is busy from the start.
double seconds_a_call(Backend& backend, Stream& stream, int calls, const std::function<void()>& body);

}  // namespace spillway

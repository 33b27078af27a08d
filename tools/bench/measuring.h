#pragma once

#include <functional>
#include <memory>

#include "runtime/base/matrix.h"
#include "runtime/kernels/backend.h"
#include "runtime/kernels/workspace.h"

namespace spillway {

// Fills a bf16 matrix on the device with values within 1 of the mean. Zeros would run faster than real data.
Matrix randomise(Stream& stream, Matrix matrix, float mean = 0);

// The mean time of `body`'s work on the stream. One more call comes first, so that the stream is busy from the start.
double seconds_a_call(Backend& backend, Stream& stream, int calls, const std::function<void()>& body);

// A stream with its kernels, and an arena to cut matrices from.
class Bench {
 protected:
  Bench(Backend& backend, int64_t arena_bytes)
      : backend_(backend),
        arena_(backend.allocate(arena_bytes)),
        free_({arena_.get(), static_cast<size_t>(arena_bytes)}),
        stream_(backend.make_stream()),
        kernels_(backend.make_kernels(*stream_)) {}

  Matrix random(int64_t rows, int64_t cols, float mean = 0) {
    return randomise(*stream_, free_.take(DType::kBf16, rows, cols), mean);
  }

  Backend& backend_;
  MemoryHold arena_;
  Workspace free_;
  std::unique_ptr<Stream> stream_;
  std::unique_ptr<Kernels> kernels_;
};

}  // namespace spillway

#include "tools/bench/measuring.h"

#include <algorithm>
#include <vector>

namespace spillway {

Matrix randomise(Stream& stream, Matrix matrix, float mean) {
  std::vector<Bf16> values(std::min<int64_t>(matrix.rows * matrix.cols, 1 << 22));
  for (size_t i = 0; i < values.size(); ++i)
    values[i] = narrow<Bf16>(static_cast<float>(RandomKey{1}.bits(i)) * 0x1p-31F - 1 + mean);
  const int64_t piece = 2 * std::ssize(values);
  for (int64_t at = 0; at < matrix.bytes(); at += piece)
    stream.copy(matrix.data + at, reinterpret_cast<std::byte*>(values.data()), std::min(piece, matrix.bytes() - at));
  stream.synchronize();
  return matrix;
}

double seconds_a_call(Backend& backend, Stream& stream, int calls, const std::function<void()>& body) {
  const std::unique_ptr<Event> start = backend.make_event(true);
  const std::unique_ptr<Event> end = backend.make_event(true);
  body();
  stream.record(*start);
  for (int i = 0; i < calls; ++i) body();
  stream.record(*end);
  end->synchronize();
  return end->seconds_since(*start) / calls;
}

}  // namespace spillway

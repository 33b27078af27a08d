#include "runtime/base/tensor_source.h"

#include <algorithm>
#include <array>

#include "runtime/base/quantise.h"

namespace spillway {

void TensorSource::read_codes(const std::string& name, int64_t first, const CodeRun& out) const {
  constexpr int64_t kPiece = 32768;
  std::array<float, kPiece> storage;
  for (int64_t done = 0; done < out.count; done += kPiece) {
    const std::span values(storage.data(), std::min(kPiece, out.count - done));
    read(name, first + done, values);
    quantise(out.codes, values, out.blocks, out.at + done);
  }
}

}  // namespace spillway

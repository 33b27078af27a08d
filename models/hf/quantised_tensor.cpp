#include "models/hf/quantised_tensor.h"

#include <algorithm>
#include <array>
#include <cstring>

#include "runtime/base/codes.h"
#include "runtime/base/quantise.h"

namespace spillway {
namespace {

constexpr int64_t kPiece = 32768;  // Elements, so that their codes stay in the cache.

}  // namespace

void QuantisedTensor::read_codes(int64_t first, const CodeRun& out) const {
  const SafetensorsReader* file = parts_.front().file;
  const StoredTensor* stored = parts_.front().stored;
  with_codes(codes_, [&]<class Code>(Code) {
    constexpr int64_t kGroupBytes = Code::kGroup / Code::kCodesAByte;
    std::array<std::byte, kPiece / Code::kCodesAByte> codes{};
    alignas(float) std::array<std::byte, kPiece / Code::kGroup * Code::kBytesAScale> scales;
    for (int64_t done = 0; done < out.count; done += kPiece) {
      const int64_t groups = std::min(kPiece, out.count - done) / Code::kGroup;
      const int64_t offset = (first + done) / Code::kCodesAByte;
      // A tensor's last group may be short.
      const std::span piece = std::span(codes).first(std::min(groups * kGroupBytes, stored->bytes - offset));
      file->read_bytes(*stored, offset, piece);
      if (codes_ == Codes::kNf4) {
        for (std::byte& pair : piece) pair = pair << 4 | pair >> 4;  // bitsandbytes has the high code first.
      }
      read_scales((first + done) / Code::kGroup, groups, scales.data());
      for (int64_t group = 0; group < groups; ++group) {
        const int64_t at = out.at + done + group * Code::kGroup;
        std::memcpy(out.blocks + Code::code_offset(at), &codes[group * kGroupBytes], kGroupBytes);
        std::memcpy(out.blocks + Code::scale_offset(at), &scales[group * Code::kBytesAScale], Code::kBytesAScale);
      }
    }
  });
}

void QuantisedTensor::read(int64_t first, DType type, std::span<float> out) const {
  dequantise_from({type, codes_}, first, out, [&](int64_t start, const CodeRun& run) { read_codes(start, run); });
}

}  // namespace spillway

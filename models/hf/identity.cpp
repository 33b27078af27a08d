#include "models/hf/identity.h"

#include <algorithm>
#include <atomic>
#include <cmath>
#include <cstring>
#include <nlohmann/json.hpp>
#include <set>

#include "models/hf/config.h"
#include "runtime/base/hash.h"
#include "runtime/host/parallel.h"

namespace spillway {
namespace {

constexpr int64_t kBlockBytes = kMiB;  // It stays in the cache between the copy, the hash and the check.
constexpr int64_t kBlocksATask = 16;

// The config and a few elements of a few tensors.
std::string sampled_fingerprint(const Json& config, const WeightFiles* weights) {
  constexpr size_t kTensors = 16;
  constexpr int64_t kElements = 64;
  Hash hash;
  hash.add(config.value().dump());
  if (weights != nullptr) {
    std::vector<TensorInfo> tensors = weights->tensors();
    std::ranges::sort(tensors, {}, &TensorInfo::name);
    for (size_t sample = 0; sample < kTensors; ++sample) {
      const TensorInfo& tensor = tensors[sample * tensors.size() / kTensors];
      std::vector<float> values(std::min(kElements, element_count(tensor.shape)));
      weights->read(tensor.name, 0, values);
      for (const float value : values) hash.add(bits_of(value));
    }
  }
  return fmt::format("the model with fingerprint {:016x}", hash.value());
}

// NaN if there is one, since without their signs floats are ordered as their bits are.
template <class T>
float largest_magnitude(std::span<const std::byte> bytes) {
  using Bits = std::conditional_t<sizeof(T) == 2, int16_t, int32_t>;
  Bits largest = 0;
  for (size_t at = 0; at < bytes.size(); at += sizeof(Bits)) {
    Bits bits = 0;
    std::memcpy(&bits, &bytes[at], sizeof bits);
    largest = std::max(largest, static_cast<Bits>(bits & std::numeric_limits<Bits>::max()));
  }
  return widen(__builtin_bit_cast(T, largest));
}

// NaN if a byte has all of these bits, which is how the small floats spell NaN.
float unless_any_has(std::span<const std::byte> bytes, uint8_t bits) {
  uint8_t largest = 0;
  for (const std::byte byte : bytes) largest = std::max<uint8_t>(largest, static_cast<uint8_t>(byte) & bits);
  return largest == bits ? NAN : 0;
}

enum class Holds : uint8_t { kUnchecked, kFloats, kE4m3, kE8m0 };

struct Block {
  std::string_view name;
  ShardTensor tensor;
  Holds holds = Holds::kUnchecked;
  int64_t offset = 0;
  int64_t bytes = 0;
  uint64_t hash = 0;
  float largest = 0;
};

Holds content_of(const QuantisedTensor& tensor, size_t part) {
  if (part == 0) return tensor.codes() == Codes::kFp8 ? Holds::kE4m3 : Holds::kUnchecked;
  if (tensor.codes() == Codes::kMxfp4) return Holds::kE8m0;
  return dtype_of_stored(tensor.parts()[part].stored->type) ? Holds::kFloats : Holds::kUnchecked;
}

float largest_in(const Block& block, std::span<const std::byte> bytes) {
  if (block.holds == Holds::kUnchecked) return 0;
  if (block.holds != Holds::kFloats) return unless_any_has(bytes, block.holds == Holds::kE4m3 ? 0x7f : 0xff);
  return with_type(dtype_of_stored(block.tensor.stored->type).value_or(DType::kFp32),
                   [&]<class T>(T) { return largest_magnitude<T>(bytes); });
}

std::vector<Block> blocks_of(const WeightFiles& weights) {
  std::vector<Block> blocks;
  const auto add = [&](std::string_view name, const ShardTensor& tensor, Holds holds, int64_t offset, int64_t bytes) {
    for (int64_t at = 0; at < bytes; at += kBlockBytes) {
      blocks.push_back({name, tensor, holds, offset + at, std::min(kBlockBytes, bytes - at)});
    }
  };
  const auto add_whole = [&](const ShardTensor& tensor, Holds holds) {
    add(tensor.stored->name, tensor, holds, 0, tensor.stored->bytes);
  };
  std::set<const QuantisedTensor*> quantised;
  for (const TensorInfo& tensor : weights.tensors()) {
    const WeightFiles::Place& place = weights.place_of(tensor.name);
    if (!place.quantised) {
      const int64_t width = size_of(place.type);
      add(tensor.name, place.tensor, Holds::kFloats, place.first * width, element_count(tensor.shape) * width);
    } else if (quantised.insert(place.quantised.get()).second) {
      const std::vector<ShardTensor>& parts = place.quantised->parts();
      for (size_t part = 0; part < parts.size(); ++part) add_whole(parts[part], content_of(*place.quantised, part));
    }
  }
  for (const ShardTensor& tensor : weights.unused()) add_whole(tensor, Holds::kUnchecked);
  return blocks;
}

void check_values(const Block& block, DType working) {
  const std::string file = block.tensor.file->path().string();
  if (!std::isfinite(block.largest)) {
    refuse("{}: tensor {} holds {}, and weights must be finite; download or export the model again", file, block.name,
           block.largest);
  }
  if (working == DType::kFp16 && !std::isfinite(widen(narrow<Fp16>(block.largest)))) {
    refuse("{}: tensor {} holds {}, which is too large for fp16; use --precision bf16 or fp32", file, block.name,
           block.largest);
  }
}

std::string tensors_fingerprint(const WeightFiles& weights, DType working) {
  std::vector<Block> blocks = blocks_of(weights);
  // From the last to the first, so that of a model too large for the page cache, that keeps what is loaded first.
  std::atomic<int64_t> unread = std::ssize(blocks);
  parallel_blocks(std::ssize(blocks), kBlocksATask, [&](int64_t begin, int64_t end) {
    std::vector<std::byte> bytes;
    for (Block& block : std::span(blocks).subspan(unread -= end - begin, end - begin)) {
      const StoredTensor& stored = *block.tensor.stored;
      bytes.resize(block.bytes);
      block.tensor.file->read_bytes(stored, block.offset, bytes);
      block.hash = Hash().add(block.name).add(stored.type).add(bytes).value();
      block.largest = largest_in(block, bytes);
    }
  });
  Hash hash;
  for (const Block& block : blocks) {
    check_values(block, working);
    hash.add(block.hash);
  }
  return fmt::format("those with fingerprint {:016x}", hash.value());
}

}  // namespace

Identity identify(const Json& config, const WeightFiles* weights, DType working) {
  return {{kSampledIdentity, sampled_fingerprint(config, weights)},
          {kTensorsIdentity, weights != nullptr ? tensors_fingerprint(*weights, working) : "random ones"}};
}

bool holds_model(const std::filesystem::path& folder, const Identity& identity) try {
  const auto sampled = identity.find(kSampledIdentity);
  const auto tensors = identity.find(kTensorsIdentity);
  if (sampled == identity.end()) return false;
  const Json config = read_config_file(folder);
  if (tensors == identity.end() && sampled_fingerprint(config, nullptr) == sampled->second) return true;
  const WeightFiles weights(folder, config, {});
  return sampled_fingerprint(config, &weights) == sampled->second &&
         (tensors == identity.end() || tensors_fingerprint(weights, DType::kFp32) == tensors->second);
} catch (const Refusal&) {
  return false;  // No run could have started from it.
}

}  // namespace spillway

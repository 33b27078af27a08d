#include "models/hf/identity.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <nlohmann/json.hpp>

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

struct Block {
  std::string_view name;
  ShardTensor tensor;
  bool used = false;
  int64_t offset = 0;
  int64_t bytes = 0;
  uint64_t hash = 0;
  float largest = 0;
};

std::vector<Block> blocks_of(const WeightFiles& weights) {
  std::vector<Block> blocks;
  const auto add = [&](std::string_view name, const ShardTensor& tensor, bool used, int64_t offset, int64_t bytes) {
    for (int64_t at = 0; at < bytes; at += kBlockBytes) {
      blocks.push_back({name, tensor, used, offset + at, std::min(kBlockBytes, bytes - at)});
    }
  };
  for (const TensorInfo& tensor : weights.tensors()) {
    const WeightFiles::Place& place = weights.place_of(tensor.name);
    const int64_t width = size_of(place.type);
    add(tensor.name, place.tensor, true, place.first * width, element_count(tensor.shape) * width);
  }
  for (const ShardTensor& tensor : weights.unused()) add(tensor.stored->name, tensor, false, 0, tensor.stored->bytes);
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
  parallel_blocks(std::ssize(blocks), kBlocksATask, [&](int64_t begin, int64_t end) {
    std::vector<std::byte> bytes;
    for (Block& block : std::span(blocks).subspan(begin, end - begin)) {
      const StoredTensor& stored = *block.tensor.stored;
      bytes.resize(block.bytes);
      block.tensor.file->read_bytes(stored, block.offset, bytes);
      block.hash = Hash().add(block.name).add(stored.type).add(bytes).value();
      if (!block.used) continue;
      with_type(dtype_of_stored(stored.type).value_or(DType::kFp32),
                [&]<class T>(T) { block.largest = largest_magnitude<T>(bytes); });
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

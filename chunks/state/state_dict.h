#pragma once

// Weights and optimizer state under Hugging Face names and whole shapes, whatever the placement.

#include <functional>
#include <map>
#include <span>
#include <string>
#include <vector>

#include "chunks/tiers/chunk_manager.h"

namespace spillway {

struct StateTensor {
  Shape shape;
  std::vector<float> values;  // Row-major. Weights are at the master's precision.

  bool operator==(const StateTensor&) const = default;
};

using StateDict = std::map<std::string, StateTensor>;

// The tensors that have this field: all have a weight, and the trainable ones have moments, unless under SGD.
std::vector<TensorInfo> tensors_with(Field field, std::span<const Parameter> parameters, const StateFormat& format);

// `source` is a FieldSource, a checkpoint's field or a model folder.
StateDict get_state_dict(const TensorSource& source, std::span<const TensorInfo> tensors);

// Hands over the same in order, as dicts of at most `max_bytes`, and holds one at a time. A larger tensor comes alone.
void for_each_state_shard(const TensorSource& source, std::span<const TensorInfo> tensors, int64_t max_bytes,
                          const std::function<void(StateDict shard)>& visit);

struct KeyMismatch {
  std::vector<std::string> missing;     // Tensors that the dict lacks. They keep their values.
  std::vector<std::string> unexpected;  // Keys that are no tensor's.
};

enum class Strictness : uint8_t { kStrict, kLenient };

// Sets one field of `tensors`; weights set the master too. A wrong shape is refused, and so is a mismatch of keys if
// the load is strict. Nothing has changed after a refusal.
KeyMismatch load_state_dict(ChunkManager& chunks, Field field, std::span<const TensorInfo> tensors,
                            const StateDict& dict, Strictness strictness = Strictness::kStrict);

}  // namespace spillway

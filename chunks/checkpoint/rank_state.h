#pragma once

#include <functional>
#include <span>
#include <vector>

#include "chunks/checkpoint/manifest.h"

namespace spillway {

// What one rank puts into a checkpoint. Over all ranks, each element must be in exactly one piece.
struct RankState {
  std::vector<TensorInfo> tensors;  // The whole shapes, at least of those that it has pieces of.
  std::vector<HeldPiece> pieces;

  // Fills `out` from element `first` of pieces[piece] on. Several threads call it at once, for some MiB each.
  std::function<void(size_t piece, int64_t first, std::span<float> out)> read;

  size_t constant_pieces = 0;  // So many of the last never change, and a snapshot does not copy them.

  int64_t bytes() const;
};

enum class SavedContent : uint8_t { kAll, kWeights };

// The narrowest type that holds every value of the field exactly.
DType saved_type(Field field, const Parameter& parameter, const StateFormat& format);

// Of all the tensors in a checkpoint.
int64_t checkpoint_bytes(std::span<const Parameter> parameters, const StateFormat& format, SavedContent content);

// The pieces whose primary copy is this rank's. It reads from `chunks`, which must outlive it.
RankState rank_state(const ChunkManager& chunks, std::span<const Parameter> parameters, const StateFormat& format,
                     SavedContent content);

}  // namespace spillway

#include "chunks/checkpoint/rank_state.h"

namespace spillway {
namespace {

bool is_saved(Field field, const Parameter& parameter, const StateFormat& format, SavedContent content) {
  return field == Field::kWeight ||
         (content == SavedContent::kAll && format.moments != Moments::kNone && parameter.trainable);
}

Piece piece_of(const HeldRun& run) {
  const Tile& tile = run.tile;
  const Shape& shape = run.tensor->shape;
  if (shape.size() == 1) return {{tile.col}, {tile.cols}, run.first, run.count};
  Piece piece{Shape(shape.size()), shape, run.first, run.count};
  piece.offset[0] = tile.row;
  piece.extent[0] = tile.rows;
  if (tile.cols < tile.tensor_cols) {
    piece.offset[1] = tile.col;
    piece.extent[1] = tile.cols;
  }
  return piece;
}

}  // namespace

int64_t RankState::bytes() const {
  int64_t total = 0;
  for (const HeldPiece& held : pieces) total += held.bytes();
  return total;
}

DType saved_type(Field field, const Parameter& parameter, const StateFormat& format) {
  if (field == Field::kWeight) return parameter.trainable && format.master_weights ? DType::kFp32 : format.weights;
  return format.moments == Moments::kFp32 ? DType::kFp32 : DType::kBf16;  // An int8 moment has 3 bits of mantissa.
}

int64_t checkpoint_bytes(std::span<const Parameter> parameters, const StateFormat& format, SavedContent content) {
  int64_t bytes = 0;
  for (const Field field : kSavedFields) {
    for (const Parameter& parameter : parameters) {
      if (!is_saved(field, parameter, format, content)) continue;
      for (const TensorInfo& part : parameter.parts)
        bytes += element_count(part.shape) * size_of(saved_type(field, parameter, format));
    }
  }
  return bytes;
}

RankState rank_state(const ChunkManager& chunks, std::span<const Parameter> parameters, const StateFormat& format,
                     SavedContent content) {
  RankState state;
  std::vector<std::pair<Field, HeldRun>> sources;
  for (const Field field : kSavedFields) {
    for (const HeldRun& run : chunks.held_runs()) {
      const Parameter& parameter = parameters[run.parameter];
      if (!is_saved(field, parameter, format, content)) continue;
      state.pieces.push_back({run.tensor->name, field, saved_type(field, parameter, format), piece_of(run)});
      sources.emplace_back(field, run);
    }
  }
  for (const Parameter& parameter : parameters) {
    state.tensors.insert(state.tensors.end(), parameter.parts.begin(), parameter.parts.end());
  }
  state.read = [&chunks, sources](size_t piece, int64_t first, std::span<float> out) {
    chunks.read(sources[piece].first, sources[piece].second, first, out);
  };
  return state;
}

}  // namespace spillway

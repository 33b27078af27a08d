#include "chunks/checkpoint/rank_state.h"

namespace spillway {
namespace {

std::vector<HeldPiece> whole_pieces(std::span<const Parameter> parameters, const StateFormat& format,
                                    SavedContent content) {
  const bool with_moments = content == SavedContent::kAll && format.moments != Moments::kNone;
  std::vector<HeldPiece> pieces;
  for (const Field field : kSavedFields) {
    for (const Parameter& parameter : parameters) {
      if (field != Field::kWeight && !(with_moments && parameter.trainable)) continue;
      for (const TensorInfo& part : parameter.parts) {
        pieces.push_back({part.name, field, saved_type(field, parameter, format), Piece::whole(part.shape)});
      }
    }
  }
  return pieces;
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
  return RankState{.pieces = whole_pieces(parameters, format, content)}.bytes();
}

RankState rank_state(const ChunkManager& chunks, std::span<const Parameter> parameters, const StateFormat& format,
                     SavedContent content) {
  RankState state{.pieces = whole_pieces(parameters, format, content)};
  for (const Parameter& parameter : parameters) {
    state.tensors.insert(state.tensors.end(), parameter.parts.begin(), parameter.parts.end());
  }
  state.read = [&chunks, pieces = state.pieces](size_t piece, int64_t first, std::span<float> out) {
    chunks.read(pieces[piece].field, pieces[piece].tensor, first, out);
  };
  return state;
}

}  // namespace spillway

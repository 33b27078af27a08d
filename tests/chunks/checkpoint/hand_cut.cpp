#include "tests/chunks/checkpoint/hand_cut.h"

#include <fstream>

#include "chunks/checkpoint/writer.h"

namespace spillway::test {

std::vector<int64_t> elements_of(const Shape& shape, const Piece& piece) {
  std::vector<int64_t> box = {0};
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    std::vector<int64_t> deeper;
    for (const int64_t outer : box) {
      for (int64_t i = 0; i < piece.extent[axis]; ++i) deeper.push_back(outer * shape[axis] + piece.offset[axis] + i);
    }
    box = std::move(deeper);
  }
  return {box.begin() + piece.first, box.begin() + piece.first + piece.count};
}

float unique_value(Field field, int64_t element) { return static_cast<float>(3 * element + static_cast<int>(field)); }

RankState cut_state(const TensorInfo& tensor, const std::vector<Piece>& pieces) {
  RankState state{.tensors = {tensor}};
  std::vector<std::vector<int64_t>> elements;
  for (const Field field : kSavedFields) {
    for (const Piece& piece : pieces) {
      state.pieces.push_back({tensor.name, field, DType::kFp32, piece});
      elements.push_back(elements_of(tensor.shape, piece));
    }
  }
  state.read = [elements, held = state.pieces](size_t piece, int64_t first, std::span<float> out) {
    for (float& value : out) value = unique_value(held[piece].field, elements[piece].at(first++));
  };
  return state;
}

void save_ranks(const std::filesystem::path& folder, const std::vector<RankState>& ranks, const RunRecord& record) {
  StagedFolder staged(folder);
  std::vector<std::string> parts(ranks.size());
  for (int rank = 0; rank < std::ssize(ranks); ++rank) parts[rank] = write_rank_files(staged.path(), rank, ranks[rank]);
  commit_checkpoint(staged, parts, record);
}

void flip_byte(const std::filesystem::path& file, int64_t position) {
  std::fstream stream(file, std::ios::in | std::ios::out | std::ios::binary);
  const int byte = stream.seekg(position).get();
  stream.seekp(position).put(static_cast<char>(byte ^ 1));
}

}  // namespace spillway::test

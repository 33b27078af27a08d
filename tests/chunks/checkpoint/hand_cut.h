#pragma once

// Checkpoints of pieces that are cut by hand, as several ranks would hold them.

#include <filesystem>

#include "chunks/checkpoint/rank_state.h"

namespace spillway::test {

// The tensor's index of each element of the piece, worked out the slow way.
std::vector<int64_t> elements_of(const Shape& shape, const Piece& piece);

// Exact in fp32, and another for every element of every field.
float unique_value(Field field, int64_t element);

// A rank with these pieces of every field of a tensor, which have their unique values.
RankState cut_state(const TensorInfo& tensor, const std::vector<Piece>& pieces);

void save_ranks(const std::filesystem::path& folder, const std::vector<RankState>& ranks, const RunRecord& record = {});

void flip_byte(const std::filesystem::path& file, int64_t position);

}  // namespace spillway::test

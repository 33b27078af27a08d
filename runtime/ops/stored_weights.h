#pragma once

#include <functional>
#include <optional>
#include <span>
#include <vector>

#include "runtime/graph/graph.h"

namespace spillway::ops {

// The weights of one product, one below the other, as they are stored. A product reads them in pieces: a plain weight
// whole and where it lies, and one that is held as codes a run of rows at a time, decoded into the workspace.
class StoredWeights {
 public:
  // Pieces are cut at multiples of `grain` rows from a weight's start. Each token meets the weights `uses` times.
  StoredWeights(const Graph& graph, std::span<const ValueId> weights, int64_t grain, int uses = 1);

  // The same for a cast to fp8, which makes a copy of each piece and reads fp8 codes as they are. So plain weights are
  // cut too, and those codes are not decoded.
  StoredWeights for_casts() const;

  size_t size() const { return weights_.size(); }
  int64_t rows() const;
  int64_t read_bytes() const;  // Of all pieces.
  int64_t cols() const { return weights_.front().cols; }
  int64_t longest_piece(const Extent& extent) const;
  int64_t workspace_bytes(const Extent& extent) const;

  // `exposed` is the share of its operands' bytes that the product does not hide behind its arithmetic.
  void add_decoding(Cost& cost, const Extent& extent, double exposed) const;

  struct Piece {
    Matrix matrix;
    int64_t first_row = 0;
    std::optional<int64_t>
        first_code;  // If it is not decoded: the matrix starts so far into the blocks at its address.
  };

  // In ascending order. The weights are the arguments from `first_argument` on.
  void for_each_piece(const Launch& launch, size_t first_argument, Workspace workspace,
                      const std::function<void(const Piece&)>& body) const;

 private:
  struct Weight {
    Encoding encoding;
    int64_t rows = 0;
    int64_t cols = 0;
  };

  bool decodes(const Weight& weight) const;
  int64_t rows_a_piece(const Weight& weight, const Extent& extent) const;

  std::vector<Weight> weights_;
  int64_t grain_;
  int uses_;
  bool for_casts_ = false;
};

}  // namespace spillway::ops

#pragma once

#include <functional>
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

  size_t size() const { return weights_.size(); }
  int64_t workspace_bytes(const Extent& extent) const;

  // `exposed` is the share of its operands' bytes that the product does not hide behind its arithmetic.
  void add_decoding(Cost& cost, const Extent& extent, double exposed) const;

  // Calls body(piece, first row) in ascending order. The weights are the arguments from `first_argument` on.
  void for_each_piece(const Launch& launch, size_t first_argument, Workspace workspace,
                      const std::function<void(Matrix, int64_t)>& body) const;

 private:
  struct Weight {
    Encoding encoding;
    int64_t rows = 0;
    int64_t cols = 0;
  };

  int64_t rows_a_piece(const Weight& weight, const Extent& extent) const;

  std::vector<Weight> weights_;
  int64_t grain_;
  int uses_;
};

}  // namespace spillway::ops

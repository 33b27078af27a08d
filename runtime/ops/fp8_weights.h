#pragma once

#include "runtime/kernels/fp8_matrix.h"
#include "runtime/ops/stored_weights.h"

namespace spillway::ops {

// StoredWeights as fp8 products read them: each piece is cast to e4m3 in the workspace, with a scale of its own.
class Fp8Weights {
 public:
  // With `transposes`, a piece of rows x cols comes as cols x rows.
  Fp8Weights(const StoredWeights& stored, bool transposes);

  size_t size() const { return stored_.size(); }
  bool transposes() const { return transposes_; }
  Fp8Weights other_way() const { return {stored_, !transposes_}; }
  int64_t workspace_bytes(const Extent& extent) const;
  void add_casting(Cost& cost, const Extent& extent) const;

  // Calls body(piece, first row as stored) in ascending order.
  void for_each_piece(const Launch& launch, size_t first_argument,
                      const std::function<void(const Fp8Matrix&, int64_t)>& body) const;

 private:
  int64_t room_for_codes(const Extent& extent) const;

  StoredWeights stored_;
  bool transposes_;
};

}  // namespace spillway::ops

#pragma once

#include "chunks/layout/layout.h"
#include "chunks/state/update_part.h"
#include "optim/update/update_rule.h"

namespace spillway {

// What the next update does to each slice. It is a SliceUpdate.
struct PendingUpdate {
  std::span<const Parameter> parameters;
  StateFormat format;
  UpdateCoefficients coefficients;
  RandomKey key;

  void operator()(const Slice& slice, UpdatePart part, const Launch& launch) const;
};

}  // namespace spillway

#pragma once

#include "runtime/graph/graph.h"

namespace spillway::ops {

// Equal runs of a value's columns, such as its query heads.
struct ColumnRuns {
  int64_t first = 0;
  int64_t run = 0;
  int64_t runs = 1;
  int64_t pitch = run;  // From one run to the next.

  int64_t width() const { return run * runs; }
  Matrix span_of(Matrix matrix) const { return matrix.columns(first, (runs - 1) * pitch + run); }
};

// A copy of those columns. Their gradient is added to x's in place, so x's other readers must each make a gradient of
// their own for it, as a sum's does not.
ValueId columns(Graph& graph, ValueId x, const ColumnRuns& runs, Recompute dropped_at = Recompute::kCheap);

// The two, side by side.
ValueId join(Graph& graph, ValueId left, ValueId right);

}  // namespace spillway::ops

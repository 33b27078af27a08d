#pragma once

#include "placement/step/pass.h"
#include "placement/step/weave.h"
#include "runtime/ops/collectives.h"

namespace spillway {

// Puts one stage's passes in order: enough forward passes to fill the later stages, then one forward and one backward
// in turn. With one stage that is simply each pass after the other.
class PipelineOrder {
 public:
  explicit PipelineOrder(const Mesh& mesh);

  Weave order(Program& program, std::vector<Pass> passes) const;

 private:
  int later_stages_;
  ops::StageExchangeOp with_previous_;
  ops::StageExchangeOp with_next_;
};

}  // namespace spillway

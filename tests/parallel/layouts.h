#pragma once

// Sessions on several ranks, and the whole tensors that they hold together.

#include "models/families/classic.h"
#include "tests/support/backend_test.h"
#include "tests/support/ranks.h"
#include "tests/support/training.h"

namespace spillway::test {

// The ranks that are left over are data-parallel.
struct Layout {
  int tp = 1;
  int pp = 1;
  int ep = 1;
  bool sp = false;
  std::optional<int> zero = 2;

  std::string name() const;
  Recipe of(Recipe recipe, World& world) const;
};

class RanksTest : public BackendTest {
 protected:
  static void run_on(int ranks, const RankBody& body) { on_ranks(ranks, body, {.on_gpu = on_gpu()}); }

  static Recipe llama(int layers = 2);    // With tied embeddings, head norms, biases and 50 ids.
  static Recipe mixtral(int layers = 2);  // With four experts and a balance loss.
  static Recipe classic(Graph (*graph)(const ClassicConfig&, GraphOptions), const ClassicConfig& config);
  static ClassicConfig with_dropout();
};

// Each token's logits less their mean, from the log-probability of every id in turn. Each sequence is one row.
Tensors centred_logits(Training& training, const std::vector<Sequence>& sequences, int vocabulary = 50);

std::vector<TensorInfo> tensors_of(Training& training);
Tensors whole(Training& training, Field field);
Tensors whole_state(Training& training);  // Weights, and moments as "<name>/1" and "<name>/2".

}  // namespace spillway::test

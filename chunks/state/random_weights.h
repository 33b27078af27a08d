#pragma once

#include <unordered_map>
#include <vector>

#include "runtime/graph/graph.h"

namespace spillway {

// The starting weights of a model that is trained from scratch. An element depends only on the seed, its tensor's name
// and its index, so every placement and backend starts from the same bits.
class RandomWeights final : public TensorSource {
 public:
  RandomWeights(std::span<const Parameter> parameters, uint64_t seed);
  void read(const std::string& name, int64_t first, std::span<float> out) const override;
  // Random in themselves, and not the values above quantised.
  void read_codes(const std::string& name, int64_t first, const CodeRun& out) const override;

 private:
  struct Tensor {
    Initializer initializer;
    int64_t cols = 0;
    RandomKey key;
  };

  std::unordered_map<std::string, Tensor> tensors_;
  std::vector<float> quantiles_;  // Of the standard normal. A look-up is ten times as fast as a logarithm and a cosine.
};

}  // namespace spillway

#include "models/layers/delta_net.h"

#include <cmath>
#include <vector>

#include "runtime/base/error.h"
#include "runtime/kernels/delta_net.h"
#include "runtime/ops/delta_net.h"

namespace spillway {
namespace {

// From scratch, rates lie around 6 and steps around 0.01, so the heads remember from a few tokens to a few hundred.
constexpr Initializer kLogRates{1.8F, 0.7F};
constexpr Initializer kStepBiases{-4.6F, 1.3F};

DeltaNet share_of(const Graph& graph, DeltaNet whole) {
  if (whole.value_heads % whole.key_heads != 0) {
    refuse("linear_num_value_heads is {}, but must be a multiple of linear_num_key_heads, which is {}",
           whole.value_heads, whole.key_heads);
  }
  if (whole.convolution_width > kDeltaChunk) {
    refuse("linear_conv_kernel_dim is {}, but can be at most {}", whole.convolution_width, kDeltaChunk);
  }
  whole.key_heads = static_cast<int>(graph.share(whole.key_heads, "key heads of linear attention"));
  whole.value_heads = static_cast<int>(graph.share(whole.value_heads, "value heads of linear attention"));
  return whole;
}

}  // namespace

ValueId delta_net(const Layers& layers, ValueId x, const DeltaNet& whole, ValueId residual) {
  Graph& graph = layers.graph;
  const DeltaNet shape = share_of(graph, whole);
  const std::vector<int64_t> qkv = {whole.key_width(), whole.key_width(), whole.value_width()};
  std::vector<Outputs> outputs = {{"in_proj_qkv", whole.qkv_width(), qkv}, {"in_proj_z", whole.value_width()}};
  const std::vector<Outputs> gates = {{"in_proj_b", whole.value_heads}, {"in_proj_a", whole.value_heads}};
  // The gates get a product of their own where their few columns would put the rows out of alignment.
  const bool together = 2 * shape.value_heads % 8 == 0;
  if (together) outputs.insert(outputs.end(), gates.begin(), gates.end());

  Split by_heads(Sharding::kRows);
  by_heads.row_segments = {qkv};
  const float tap_deviation = 1 / std::sqrt(3 * static_cast<float>(whole.convolution_width));
  const ops::DeltaInputs inputs{
      layers.widen(x, outputs, /*bias=*/false, Recompute::kProjections),
      together ? kNoValue : layers.widen(x, gates, /*bias=*/false, Recompute::kProjections),
      graph.parameter({layers.prefix + "conv1d.weight", {whole.qkv_width(), 1, whole.convolution_width}},
                      {0, tap_deviation}, by_heads),
      graph.parameter({layers.prefix + "A_log", {whole.value_heads}}, kLogRates, Sharding::kColumns),
      graph.parameter({layers.prefix + "dt_bias", {whole.value_heads}}, kStepBiases, Sharding::kColumns),
      layers.gain("norm", whole.value_size, Sharding::kShared)};
  return layers.add_back("out_proj", ops::delta_net(graph, inputs, shape), /*bias=*/false, residual);
}

}  // namespace spillway

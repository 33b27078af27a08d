#include "models/layers/classic_layers.h"

#include "runtime/ops/classic.h"

namespace spillway {

ValueId layer_norm(const Layers& layers, const std::string& name, ValueId x, float epsilon) {
  const int64_t width = layers.graph.value(x).cols;
  const ValueId weight = layers.gain(name, width);
  const ValueId bias = layers.graph.parameter({layers.prefix + name + ".bias", {width}}, {});
  return ops::layer_norm(layers.graph, x, weight, bias, epsilon);
}

ops::Linear declare_dense(const Layers& layers, const std::string& name, int64_t inputs, int64_t outputs,
                          Sharding sharding, bool transposed, int segments) {
  const Shape shape = transposed ? Shape{inputs, outputs} : Shape{outputs, inputs};
  const ValueId weight = layers.graph.parameter({layers.prefix + name + ".weight", shape}, {0, layers.init_deviation},
                                                {transposed ? ops::transposed(sharding) : sharding, segments});
  const ValueId bias =
      layers.graph.parameter({layers.prefix + name + ".bias", {outputs}}, {},
                             {sharding == Sharding::kRows ? Sharding::kColumns : Sharding::kReplicated, segments});
  return {.name = name, .weights = {weight}, .biases = {bias}, .transposed = transposed};
}

ValueId add_back_with_dropout(const Layers& layers, const ops::Linear& linear, ValueId x, float rate,
                              ValueId residual) {
  Graph& graph = layers.graph;
  const ValueId out = row_parallel(graph, x, linear, rate == 0 ? residual : kNoValue);
  return rate == 0 ? out : ops::dropout(graph, out, {layers.prefix + linear.name, rate}, residual);
}

}  // namespace spillway

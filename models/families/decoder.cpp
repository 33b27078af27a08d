#include "models/families/decoder.h"

#include <fmt/core.h>

#include <algorithm>

#include "models/layers/experts.h"
#include "models/layers/layers.h"
#include "runtime/ops/ops.h"

namespace spillway {
namespace {

ValueId self_attention(const Layers& layers, const DecoderConfig& config, int window, ValueId x) {
  Graph& graph = layers.graph;
  const AttentionShape whole{config.heads, config.kv_heads, config.head_size, window};
  const AttentionShape shape = layers.share_of(whole);
  const Layers attention = layers.within("self_attn");
  ValueId qkv =
      attention.widen(layers.rms_norm("input_layernorm", x, config.norm_epsilon),
                      {{"q_proj", whole.query_width()}, {"k_proj", whole.key_width()}, {"v_proj", whole.key_width()}},
                      config.qkv_bias, Recompute::kProjections);
  if (config.qk_norm) {
    const ValueId query_gain = attention.gain("q_norm", shape.head_size, Sharding::kShared);
    const ValueId key_gain = attention.gain("k_norm", shape.head_size, Sharding::kShared);
    qkv = ops::head_norm(graph, qkv, query_gain, key_gain, shape, config.norm_epsilon);
  }
  qkv = ops::rope(graph, qkv, shape, config.rope_frequencies, config.rope_scale);
  return attention.add_back("o_proj", ops::attention(graph, qkv, shape), config.output_bias, x);
}

ValueId gated_mlp(const Layers& layers, const DecoderConfig& config, ValueId x) {
  const Layers mlp = layers.within("mlp");
  const ValueId gate_up = mlp.widen(layers.rms_norm("post_attention_layernorm", x, config.norm_epsilon),
                                    {{"gate_proj", config.intermediate}, {"up_proj", config.intermediate}},
                                    config.mlp_bias, Recompute::kMlp);
  return mlp.add_back("down_proj", ops::swiglu(layers.graph, gate_up), config.mlp_bias, x);
}

}  // namespace

Graph decoder_graph(const DecoderConfig& config, GraphOptions options, const Lora& lora) {
  Graph graph(std::move(options));
  const Layers model{graph, "model.", config.init_deviation, &lora};
  const Shape table_shape = {config.vocabulary, config.hidden};

  graph.begin_block("embedding");
  const ValueId table = graph.parameter({"model.embed_tokens.weight", table_shape},
                                        {0, config.init_deviation, config.padding_id}, Sharding::kRows);
  ValueId x = graph.redistribute(ops::embedding(graph, table, config.padding_id), Sharding::kReplicated);

  for (int index = 0; index < config.layers; ++index) {
    graph.begin_block(fmt::format("layer {}", index));
    const Layers layer = model.within(fmt::format("layers.{}", index));
    x = self_attention(layer, config, config.windows.empty() ? 0 : config.windows[index], x);
    x = std::ranges::binary_search(config.experts.layers, index) ? expert_mlp(layer, config, x)
                                                                 : gated_mlp(layer, config, x);
  }

  graph.begin_block("head");
  x = graph.redistribute(model.rms_norm("norm", x, config.norm_epsilon), Sharding::kShared);
  ops::head_loss(graph, x,
                 config.tied_embeddings
                     ? table
                     : graph.parameter({"lm_head.weight", table_shape}, {0, config.init_deviation}, Sharding::kRows));
  return graph;
}

}  // namespace spillway

#include "tests/support/decoder.h"

#include <algorithm>

namespace spillway::test {

Graph decoder_graph(const DecoderConfig& config, GraphOptions options) {
  const DecoderConfig::Mixture& experts = config.experts;
  Decoder decoder{.vocabulary = config.vocabulary,
                  .hidden = config.hidden,
                  .layers = config.layers,
                  .heads = {config.heads, config.kv_heads, config.head_size},
                  .init_deviation = config.init_deviation,
                  .windows = config.windows,
                  .rotary = {config.rope_frequencies},
                  .experts = {experts.count, experts.top_k, experts.intermediate, true, experts.layers}};
  decoder.names.tied = config.tied_embeddings;
  decoder.define = [&](const Decoder& model, DecoderGraph& graph) {
    ValueId x = graph.embed();
    for (int index = 0; index < model.layers; ++index) {
      const Layers layer = graph.begin_layer(index);
      SelfAttention attention(layer.within("self_attn"), layer.rms_norm("input_layernorm", x, model.norm_epsilon),
                              model.attention(index), config.qkv_bias);
      if (config.qk_norm) attention.norm_heads(model.norm_epsilon);
      x = attention.rotate(model.rotary).add_to(x, config.output_bias);
      const ValueId normed = layer.rms_norm("post_attention_layernorm", x, model.norm_epsilon);
      x = std::ranges::binary_search(experts.layers, index)
              ? expert_mlp(layer.within("mlp"), normed, model.experts, {}, x)
              : layer.within("mlp").gated_mlp(normed, config.intermediate, config.mlp_bias, x);
    }
    graph.predict(graph.begin_head().rms_norm("norm", x, model.norm_epsilon));
  };
  return decoder.graph(std::move(options), {config.lora, experts.balance_weight});
}

}  // namespace spillway::test

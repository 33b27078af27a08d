#include <algorithm>

#include "models/families/families.h"
#include "models/hf/decoder_keys.h"

namespace spillway::families {
namespace {

void drop_dense_layers(const Json& config, std::vector<int>& layers) {
  const int step = count_or(config["decoder_sparse_step"], 1, kMaxCount);
  std::erase_if(layers, [step](int layer) { return (layer + 1) % step != 0; });
  const Json dense = config["mlp_only_layers"];
  if (!dense.is_set()) return;
  for (const Json& layer : dense.items(kMaxCount)) std::erase(layers, layer.integer(0, kMaxCount));
}

}  // namespace

Decoder qwen3_moe(const Json& config) {
  require_silu(config["hidden_act"]);
  Decoder qwen3_moe = read_older_decoder(config, "Qwen3MoeForCausalLM",
                                         {.vocabulary = 151936,
                                          .hidden = 2048,
                                          .intermediate = 6144,
                                          .layers = 24,
                                          .kv_heads = 4,
                                          .max_positions = 32768});
  qwen3_moe.windows.assign(qwen3_moe.layers,
                           is_on(config["use_sliding_window"]) ? window_or(config["sliding_window"], 4096) : 0);
  read_experts(config, "num_experts", 128, 8, qwen3_moe);
  qwen3_moe.experts.intermediate = count_or<int64_t>(config["moe_intermediate_size"], 768, kMaxWidth);
  qwen3_moe.experts.normalise = is_on(config["norm_topk_prob"]);
  drop_dense_layers(config, qwen3_moe.experts.layers);
  const bool attention_bias = is_on(config["attention_bias"]);

  qwen3_moe.define = [=](const Decoder& model, DecoderGraph& graph) {
    ValueId x = graph.embed();
    for (int index = 0; index < model.layers; ++index) {
      const Layers layer = graph.begin_layer(index);
      ValueId normed = layer.rms_norm("input_layernorm", x, model.norm_epsilon);
      x = SelfAttention(layer.within("self_attn"), normed, model.attention(index), attention_bias)
              .norm_heads(model.norm_epsilon)
              .rotate(model.rotary)
              .add_to(x, attention_bias);
      normed = layer.rms_norm("post_attention_layernorm", x, model.norm_epsilon);
      const Layers mlp = layer.within("mlp");
      x = std::ranges::binary_search(model.experts.layers, index)
              ? expert_mlp(mlp, normed, model.experts, model.names.experts, x)
              : mlp.gated_mlp(normed, model.intermediate, /*bias=*/false, x);
    }
    graph.predict(graph.begin_head().rms_norm("norm", x, model.norm_epsilon));
  };
  return qwen3_moe;
}

}  // namespace spillway::families

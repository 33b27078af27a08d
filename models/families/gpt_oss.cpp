#include "models/families/families.h"
#include "models/hf/decoder_keys.h"

namespace spillway::families {

Decoder gpt_oss(const Json& config) {
  constexpr Gating kGating{.linear = 1.702F, .limit = 7, .up_offset = 1, .interleaved = true};
  constexpr RopeDefaults kRope{
      150000, R"({"rope_type": "yarn", "factor": 32, "truncate": false, "original_max_position_embeddings": 4096})"};
  require_silu(config["hidden_act"]);
  if (const Json limit = config["swiglu_limit"]; limit.is_set() && limit.number() != kGating.limit) {
    limit.reject("transformers always cuts at 7, so the export would not compute what was trained");
  }
  Decoder gpt_oss = read_decoder(config, "GptOssForCausalLM",
                                 {.vocabulary = 201088,
                                  .hidden = 2880,
                                  .intermediate = 2880,
                                  .layers = 36,
                                  .heads = 64,
                                  .kv_heads = 8,
                                  .head_size = 64,
                                  .max_positions = 131072,
                                  .norm_epsilon = 1e-5F,
                                  .rope = kRope});
  gpt_oss.windows = read_windows_but_every(config, gpt_oss.layers, 128, 2);
  read_experts(config, "num_local_experts", 128, 4, gpt_oss);
  gpt_oss.experts.intermediate = gpt_oss.intermediate;
  gpt_oss.experts.gating = kGating;
  gpt_oss.experts.bias = true;
  gpt_oss.names.experts = {.saved_fused = true, .transposed = true};
  const bool bias = !config["attention_bias"].exists() || is_on(config["attention_bias"]);

  gpt_oss.define = [=](const Decoder& model, DecoderGraph& graph) {
    ValueId x = graph.embed();
    for (int index = 0; index < model.layers; ++index) {
      const Layers layer = graph.begin_layer(index);
      ValueId normed = layer.rms_norm("input_layernorm", x, model.norm_epsilon);
      x = SelfAttention(layer.within("self_attn"), normed, model.attention(index), bias)
              .rotate(model.rotary)
              .with_sinks()
              .add_to(x, bias);
      normed = layer.graph.redistribute(layer.rms_norm("post_attention_layernorm", x, model.norm_epsilon),
                                        Sharding::kShared);
      const Layers mlp = layer.within("mlp");
      x = apply_experts(mlp, normed, route_by(mlp, "router", normed, model.experts), model.experts, model.names.experts,
                        x);
    }
    graph.predict(graph.begin_head().rms_norm("norm", x, model.norm_epsilon));
  };
  return gpt_oss;
}

}  // namespace spillway::families

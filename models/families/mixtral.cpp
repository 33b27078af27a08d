#include "models/families/families.h"
#include "models/hf/decoder_keys.h"

namespace spillway::families {

Decoder mixtral(const Json& config) {
  require_silu(config["hidden_act"]);
  Decoder mixtral = read_older_decoder(config, "MixtralForCausalLM",
                                       {.vocabulary = 32000,
                                        .intermediate = 14336,
                                        .kv_heads = 8,
                                        .max_positions = 131072,
                                        .norm_epsilon = 1e-5F,
                                        .rope = {1e6}});
  mixtral.windows.assign(mixtral.layers, window_or(config["sliding_window"], 0));
  if (const Json jitter = config["router_jitter_noise"]; jitter.is_set() && jitter.number() != 0) {
    jitter.reject("router jitter is not implemented, so set it to 0 to train without it");
  }
  read_experts(config, "num_local_experts", 8, 2, mixtral);
  mixtral.experts.intermediate = mixtral.intermediate;
  mixtral.names.experts = {.gate = "w1", .up = "w3", .down = "w2"};
  mixtral.names.renamings = {{".block_sparse_moe.", ".mlp."}};

  mixtral.define = [](const Decoder& model, DecoderGraph& graph) {
    ValueId x = graph.embed();
    for (int index = 0; index < model.layers; ++index) {
      const Layers layer = graph.begin_layer(index);
      ValueId normed = layer.rms_norm("input_layernorm", x, model.norm_epsilon);
      x = SelfAttention(layer.within("self_attn"), normed, model.attention(index), /*bias=*/false)
              .rotate(model.rotary)
              .add_to(x, /*bias=*/false);
      normed = layer.rms_norm("post_attention_layernorm", x, model.norm_epsilon);
      x = expert_mlp(layer.within("block_sparse_moe"), normed, model.experts, model.names.experts, x);
    }
    graph.predict(graph.begin_head().rms_norm("norm", x, model.norm_epsilon));
  };
  return mixtral;
}

}  // namespace spillway::families

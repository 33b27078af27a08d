#include "models/families/families.h"
#include "models/hf/decoder_keys.h"

namespace spillway::families {

Decoder llama(const Json& config) {
  require_silu(config["hidden_act"]);
  Decoder llama = read_older_decoder(config, "LlamaForCausalLM",
                                     {.vocabulary = 32000, .intermediate = 11008, .max_positions = 2048});
  const bool attention_bias = is_on(config["attention_bias"]);
  const bool mlp_bias = is_on(config["mlp_bias"]);

  llama.define = [=](const Decoder& model, DecoderGraph& graph) {
    ValueId x = graph.embed();
    for (int index = 0; index < model.layers; ++index) {
      const Layers layer = graph.begin_layer(index);
      ValueId normed = layer.rms_norm("input_layernorm", x, model.norm_epsilon);
      x = SelfAttention(layer.within("self_attn"), normed, model.attention(index), attention_bias)
              .rotate(model.rotary)
              .add_to(x, attention_bias);
      normed = layer.rms_norm("post_attention_layernorm", x, model.norm_epsilon);
      x = layer.within("mlp").gated_mlp(normed, model.intermediate, mlp_bias, x);
    }
    graph.predict(graph.begin_head().rms_norm("norm", x, model.norm_epsilon));
  };
  return llama;
}

}  // namespace spillway::families

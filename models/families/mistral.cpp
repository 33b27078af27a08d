#include "models/families/families.h"
#include "models/hf/decoder_keys.h"

namespace spillway::families {

void mistral_layers(const Decoder& model, DecoderGraph& graph) {
  ValueId x = graph.embed();
  for (int index = 0; index < model.layers; ++index) {
    const Layers layer = graph.begin_layer(index);
    ValueId normed = layer.rms_norm("input_layernorm", x, model.norm_epsilon);
    x = SelfAttention(layer.within("self_attn"), normed, model.attention(index), /*bias=*/false)
            .rotate(model.rotary)
            .add_to(x, /*bias=*/false);
    normed = layer.rms_norm("post_attention_layernorm", x, model.norm_epsilon);
    x = layer.within("mlp").gated_mlp(normed, model.intermediate, /*bias=*/false, x);
  }
  graph.predict(graph.begin_head().rms_norm("norm", x, model.norm_epsilon));
}

Decoder mistral(const Json& config) {
  require_silu(config["hidden_act"]);
  Decoder mistral =
      read_older_decoder(config, "MistralForCausalLM",
                         {.vocabulary = 32000, .intermediate = 14336, .kv_heads = 8, .max_positions = 131072});
  mistral.windows =
      read_windows(config, mistral.layers, window_or(config["sliding_window"], 4096), 0, "sliding_window");

  mistral.define = mistral_layers;
  return mistral;
}

}  // namespace spillway::families

#include "models/families/families.h"
#include "models/hf/decoder_keys.h"

namespace spillway::families {

Decoder qwen2(const Json& config) {
  require_silu(config["hidden_act"]);
  Decoder qwen2 =
      read_older_decoder(config, "Qwen2ForCausalLM",
                         {.vocabulary = 151936, .intermediate = 22016, .kv_heads = 32, .max_positions = 32768});
  qwen2.windows = read_upper_windows(config, qwen2.layers);

  qwen2.define = [](const Decoder& model, DecoderGraph& graph) {
    ValueId x = graph.embed();
    for (int index = 0; index < model.layers; ++index) {
      const Layers layer = graph.begin_layer(index);
      ValueId normed = layer.rms_norm("input_layernorm", x, model.norm_epsilon);
      x = SelfAttention(layer.within("self_attn"), normed, model.attention(index), /*bias=*/true)
              .rotate(model.rotary)
              .add_to(x, /*bias=*/false);
      normed = layer.rms_norm("post_attention_layernorm", x, model.norm_epsilon);
      x = layer.within("mlp").gated_mlp(normed, model.intermediate, /*bias=*/false, x);
    }
    graph.predict(graph.begin_head().rms_norm("norm", x, model.norm_epsilon));
  };
  return qwen2;
}

}  // namespace spillway::families

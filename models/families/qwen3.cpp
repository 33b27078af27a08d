#include "models/families/families.h"
#include "models/hf/decoder_keys.h"

namespace spillway::families {

Decoder qwen3(const Json& config) {
  require_silu(config["hidden_act"]);
  Decoder qwen3 = read_older_decoder(
      config, "Qwen3ForCausalLM",
      {.vocabulary = 151936, .intermediate = 22016, .kv_heads = 32, .head_size = 128, .max_positions = 32768});
  qwen3.windows = read_upper_windows(config, qwen3.layers);
  const bool attention_bias = is_on(config["attention_bias"]);

  qwen3.define = [=](const Decoder& model, DecoderGraph& graph) {
    ValueId x = graph.embed();
    for (int index = 0; index < model.layers; ++index) {
      const Layers layer = graph.begin_layer(index);
      ValueId normed = layer.rms_norm("input_layernorm", x, model.norm_epsilon);
      x = SelfAttention(layer.within("self_attn"), normed, model.attention(index), attention_bias)
              .norm_heads(model.norm_epsilon)
              .rotate(model.rotary)
              .add_to(x, attention_bias);
      normed = layer.rms_norm("post_attention_layernorm", x, model.norm_epsilon);
      x = layer.within("mlp").gated_mlp(normed, model.intermediate, /*bias=*/false, x);
    }
    graph.predict(graph.begin_head().rms_norm("norm", x, model.norm_epsilon));
  };
  return qwen3;
}

}  // namespace spillway::families

#include "models/families/families.h"
#include "models/hf/decoder_keys.h"

namespace spillway::families {

Decoder olmo3(const Json& config) {
  constexpr double kTheta = 5e5;
  require_silu(config["hidden_act"]);
  Decoder olmo3 = read_sizes(
      config, "Olmo3ForCausalLM",
      {.vocabulary = 50304, .intermediate = 11008, .max_positions = 2048, .norm_epsilon = 1e-5F, .padding_id = 1});
  olmo3.windows = read_windows_but_every(config, olmo3.layers, 4096, 4);
  const Json theta = config["rope_theta"];
  if (theta.is_set() && theta.number() != kTheta &&
      !config["rope_parameters"]["sliding_attention"]["rope_theta"].is_set()) {
    theta.reject(
        "transformers 4 gives it to the sliding layers and 5 does not, so give each its own in rope_parameters");
  }
  const auto rotary = [&](const char* type) {
    return rotary_of(read_layer_rope(config, type, theta, {kTheta}, olmo3.heads.head_size, olmo3.max_positions));
  };
  olmo3.rotary = rotary("full_attention");
  const Rotary sliding = rotary("sliding_attention");
  const bool bias = is_on(config["attention_bias"]);

  olmo3.define = [=](const Decoder& model, DecoderGraph& graph) {
    ValueId x = graph.embed();
    for (int index = 0; index < model.layers; ++index) {
      const Layers layer = graph.begin_layer(index);
      ValueId term = SelfAttention(layer.within("self_attn"), x, model.attention(index), bias)
                         .norm_across_heads(model.norm_epsilon)
                         .rotate(model.windows[index] > 0 ? sliding : model.rotary)
                         .output(bias);
      x = layer.rms_norm("post_attention_layernorm", term, model.norm_epsilon, {.residual = x});
      term = layer.within("mlp").gated_mlp(x, model.intermediate, /*bias=*/false, kNoValue);
      x = layer.rms_norm("post_feedforward_layernorm", term, model.norm_epsilon, {.residual = x});
    }
    graph.predict(graph.begin_head().rms_norm("norm", x, model.norm_epsilon));
  };
  return olmo3;
}

}  // namespace spillway::families

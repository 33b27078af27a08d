#include <cmath>

#include "models/families/families.h"
#include "models/hf/gemma_keys.h"

namespace spillway::families {

Decoder gemma3(const Json& config) {
  if (const Json both = config["use_bidirectional_attention"]; is_on(both)) {
    both.reject("only causal attention is implemented for this family");
  }
  if (const Json cap = config["attn_logit_softcapping"]; cap.is_set()) {
    cap.reject("capped attention scores are not implemented, nor does transformers apply them; set it to null");
  }
  Decoder gemma3 = read_gemma(config, "Gemma3ForCausalLM", 262208, 26);
  gemma3.heads.scale = 1 / std::sqrt(positive_or(config["query_pre_attn_scalar"], 256));
  gemma3.windows =
      read_windows_but_every(config, gemma3.layers, 4096, count_or(config["sliding_window_pattern"], 6, kMaxCount));
  const auto rotary = [&](const char* type, const char* theta_key, double theta) {
    return rotary_of(
        read_layer_rope(config, type, config[theta_key], {theta}, gemma3.heads.head_size, gemma3.max_positions));
  };
  gemma3.rotary = rotary("full_attention", "rope_theta", 1e6);
  const Rotary sliding = rotary("sliding_attention", "rope_local_base_freq", 1e4);
  const bool bias = is_on(config["attention_bias"]);
  const float cap = read_logit_cap(config);

  gemma3.define = [=](const Decoder& model, DecoderGraph& graph) {
    const auto norm = [&](const Layers& layers, const char* name, ValueId x, ValueId residual = kNoValue) {
      return layers.rms_norm(name, x, model.norm_epsilon, {.offset = 1, .residual = residual});
    };
    ValueId x = graph.embed(embedding_scale(graph.body().graph, model.hidden));
    for (int index = 0; index < model.layers; ++index) {
      const Layers layer = graph.begin_layer(index);
      ValueId term =
          SelfAttention(layer.within("self_attn"), norm(layer, "input_layernorm", x), model.attention(index), bias)
              .norm_heads(model.norm_epsilon, /*offset=*/1)
              .rotate(model.windows[index] > 0 ? sliding : model.rotary)
              .output(bias);
      x = norm(layer, "post_attention_layernorm", term, x);
      term = layer.within("mlp").gated_mlp(norm(layer, "pre_feedforward_layernorm", x), model.intermediate,
                                           /*bias=*/false, kNoValue, Gating::gelu());
      x = norm(layer, "post_feedforward_layernorm", term, x);
    }
    graph.predict(norm(graph.begin_head(), "norm", x), cap);
  };
  return gemma3;
}

}  // namespace spillway::families

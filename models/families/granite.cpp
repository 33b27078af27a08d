#include "models/families/families.h"
#include "models/hf/decoder_keys.h"
#include "runtime/ops/scale.h"

namespace spillway::families {

Decoder granite(const Json& config) {
  require_silu(config["hidden_act"]);
  Decoder granite =
      read_decoder(config, "GraniteForCausalLM", {.vocabulary = 32000, .intermediate = 11008, .max_positions = 2048});
  granite.heads.scale = positive_or(config["attention_multiplier"], 1);
  const float embedding_factor = positive_or(config["embedding_multiplier"], 1);
  const float residual_factor = positive_or(config["residual_multiplier"], 1);
  const float logit_factor = 1 / positive_or(config["logits_scaling"], 1);
  const bool attention_bias = is_on(config["attention_bias"]);
  const bool mlp_bias = is_on(config["mlp_bias"]);

  granite.define = [=](const Decoder& model, DecoderGraph& graph) {
    ValueId x = graph.embed(embedding_factor);
    for (int index = 0; index < model.layers; ++index) {
      const Layers layer = graph.begin_layer(index);
      ValueId normed = layer.rms_norm("input_layernorm", x, model.norm_epsilon);
      ValueId term = SelfAttention(layer.within("self_attn"), normed, model.attention(index), attention_bias)
                         .rotate(model.rotary)
                         .output(attention_bias);
      x = ops::scale(layer.graph, term, residual_factor, x);
      normed = layer.rms_norm("post_attention_layernorm", x, model.norm_epsilon);
      term = layer.within("mlp").gated_mlp(normed, model.intermediate, mlp_bias, kNoValue);
      x = ops::scale(layer.graph, term, residual_factor, x);
    }
    // The head is linear, so the last norm can scale the logits.
    graph.predict(graph.begin_head().rms_norm("norm", x, model.norm_epsilon, {.scale = logit_factor}));
  };
  return granite;
}

}  // namespace spillway::families

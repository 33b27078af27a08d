#include "models/families/families.h"
#include "models/hf/decoder_keys.h"

namespace spillway::families {

Decoder phi3(const Json& config) {
  require_silu(config["hidden_act"]);
  // transformers reads embd_pdrop too, and does not apply it.
  if (const Json rate = config["resid_pdrop"]; rate.is_set() && rate.number() != 0)
    rate.reject("this dropout is not implemented, so set it to 0 to train without it");
  Decoder phi3 = read_decoder(config, "Phi3ForCausalLM",
                              {.vocabulary = 32064,
                               .hidden = 3072,
                               .intermediate = 8192,
                               .max_positions = 4096,
                               .norm_epsilon = 1e-5F,
                               .rope = {.turned_share = 1, .long_after = 4096},
                               .padding_id = 32000});
  phi3.windows.assign(phi3.layers, window_or(config["sliding_window"], 0));

  phi3.define = [](const Decoder& model, DecoderGraph& graph) {
    const int64_t width = model.intermediate;
    ValueId x = graph.embed();
    for (int index = 0; index < model.layers; ++index) {
      const Layers layer = graph.begin_layer(index);
      ValueId normed = layer.rms_norm("input_layernorm", x, model.norm_epsilon);
      x = SelfAttention(layer.within("self_attn"), normed, model.attention(index), /*bias=*/false, Projected::kFused)
              .rotate(model.rotary)
              .add_to(x, /*bias=*/false);
      normed = layer.rms_norm("post_attention_layernorm", x, model.norm_epsilon);
      const Layers mlp = layer.within("mlp");
      const ValueId gate_up =
          mlp.widen(normed, {{"gate_up_proj", 2 * width, {width, width}}}, /*bias=*/false, Recompute::kMlp);
      x = mlp.add_back("down_proj", ops::glu(mlp.graph, gate_up), /*bias=*/false, x);
    }
    graph.predict(graph.begin_head().rms_norm("norm", x, model.norm_epsilon));
  };
  return phi3;
}

}  // namespace spillway::families

#include <fmt/core.h>

#include "models/families/families.h"
#include "models/hf/decoder_keys.h"

namespace spillway::families {
namespace {

std::vector<bool> read_rotated_layers(const Json& config, int layers) {
  std::vector<bool> rotated;
  const Json flags = config["no_rope_layers"];  // In spite of its name, 1 is a layer with RoPE.
  if (flags.is_set()) {
    for (const Json& flag : flags.items(kMaxCount)) rotated.push_back(flag.integer(0, 1) == 1);
    if (std::ssize(rotated) < layers)
      flags.reject(fmt::format("it must have an item for each of the {} layers", layers));
    return rotated;
  }
  const int every = count_or(config["no_rope_layer_interval"], 4, kMaxCount);
  for (int layer = 1; layer <= layers; ++layer) rotated.push_back(layer % every != 0);
  return rotated;
}

}  // namespace

Decoder smollm3(const Json& config) {
  require_silu(config["hidden_act"]);
  Decoder smollm3 = read_decoder(config, "SmolLM3ForCausalLM",
                                 {.vocabulary = 128256,
                                  .hidden = 2048,
                                  .intermediate = 11008,
                                  .layers = 36,
                                  .heads = 16,
                                  .kv_heads = 4,
                                  .max_positions = 32768,
                                  .rope = {2e6},
                                  .padding_id = 128004,
                                  .tied = true});
  const std::vector<bool> rotated = read_rotated_layers(config, smollm3.layers);
  const int window = is_on(config["use_sliding_window"]) ? window_or(config["sliding_window"], 0) : 0;
  smollm3.windows = read_windows(config, smollm3.layers, window, 0, "sliding_window and use_sliding_window");
  for (int layer = 0; layer < smollm3.layers && !config["layer_types"].is_set(); ++layer) {
    if (rotated[layer]) smollm3.windows[layer] = 0;
  }
  const bool attention_bias = is_on(config["attention_bias"]);
  const bool mlp_bias = is_on(config["mlp_bias"]);

  smollm3.define = [=](const Decoder& model, DecoderGraph& graph) {
    ValueId x = graph.embed();
    for (int index = 0; index < model.layers; ++index) {
      const Layers layer = graph.begin_layer(index);
      ValueId normed = layer.rms_norm("input_layernorm", x, model.norm_epsilon);
      SelfAttention attention(layer.within("self_attn"), normed, model.attention(index), attention_bias);
      if (rotated[index]) attention.rotate(model.rotary);
      x = attention.add_to(x, attention_bias);
      normed = layer.rms_norm("post_attention_layernorm", x, model.norm_epsilon);
      x = layer.within("mlp").gated_mlp(normed, model.intermediate, mlp_bias, x);
    }
    graph.predict(graph.begin_head().rms_norm("norm", x, model.norm_epsilon));
  };
  return smollm3;
}

}  // namespace spillway::families

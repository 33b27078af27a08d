#include "models/families/families.h"
#include "models/hf/decoder_keys.h"

namespace spillway::families {

Decoder ministral3(const Json& config) {
  constexpr RopeDefaults kRope{.settings = R"({"rope_type": "yarn", "rope_theta": 1e6, "factor": 16, "mscale": 1,
      "mscale_all_dim": 1, "original_max_position_embeddings": 16384, "llama_4_scaling_beta": 0.1})"};
  require_silu(config["hidden_act"]);
  Decoder ministral3 = read_decoder(config, "Ministral3ForCausalLM",
                                    {.vocabulary = 131072,
                                     .intermediate = 14336,
                                     .layers = 34,
                                     .kv_heads = 8,
                                     .head_size = 128,
                                     .max_positions = 262144,
                                     .norm_epsilon = 1e-5F,
                                     .rope = kRope,
                                     .padding_id = 11});
  ministral3.windows.assign(ministral3.layers, window_or(config["sliding_window"], 0));
  const Json rope = rope_settings_of(config, kRope);
  ministral3.rotary.query_growth = static_cast<float>(rope["llama_4_scaling_beta"].number());
  if (ministral3.rotary.trained_positions == 0) {
    ministral3.rotary.trained_positions =
        static_cast<int32_t>(rope["original_max_position_embeddings"].integer(1, kMaxPositions));
  }
  ministral3.define = mistral_layers;
  return ministral3;
}

}  // namespace spillway::families

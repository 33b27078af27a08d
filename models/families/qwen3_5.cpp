#include "models/families/families.h"
#include "models/hf/decoder_keys.h"
#include "models/layers/delta_net.h"
#include "models/layers/projection.h"

namespace spillway::families {
namespace {

using Mlp = std::function<ValueId(const Decoder&, const Layers& mlp, ValueId x, ValueId residual)>;

// Keys of the makers' configs that transformers does not read: it always computes what their usual values say.
void refuse_other_gates(const Json& config) {
  if (const Json gate = config["attn_output_gate"]; gate.exists() && !is_on(gate))
    gate.reject("only gated attention is implemented for this family");
  require_silu(config["hidden_act"]);
  if (config["output_gate_type"].is_set()) require_silu(config["output_gate_type"]);
}

Decoder read_hybrid(const Json& config, std::string_view architecture, DecoderDefaults defaults, const Mlp& mlp) {
  refuse_other_gates(config);
  defaults.vocabulary = 248320;
  defaults.heads = 16;
  defaults.head_size = 256;
  defaults.max_positions = 32768;
  defaults.rope.turned_share = 0.25;  // mrope_section changes nothing for text, whose three positions are equal.
  Decoder hybrid = read_decoder(config, architecture, defaults);
  hybrid.names.renamings = {{"model.", "model.language_model."}};
  const std::vector<bool> attends = read_full_layers(config, hybrid.layers, "linear_attention",
                                                     count_or(config["full_attention_interval"], 4, kMaxCount));
  const DeltaNet delta{count_or(config["linear_num_key_heads"], 16, kMaxCount),
                       count_or(config["linear_num_value_heads"], 32, kMaxCount),
                       count_or(config["linear_key_head_dim"], 128, kMaxCount),
                       count_or(config["linear_value_head_dim"], 128, kMaxCount),
                       count_or(config["linear_conv_kernel_dim"], 4, kMaxCount),
                       hybrid.norm_epsilon};
  if (delta.value_heads % delta.key_heads != 0)
    config["linear_num_key_heads"].reject("it must divide linear_num_value_heads");
  const bool bias = is_on(config["attention_bias"]);

  hybrid.define = [=](const Decoder& model, DecoderGraph& graph) {
    const auto norm = [&](const Layers& layers, const char* name, ValueId x) {
      return layers.rms_norm(name, x, model.norm_epsilon, {.offset = 1});
    };
    ValueId x = graph.embed();
    for (int index = 0; index < model.layers; ++index) {
      const Layers layer = graph.begin_layer(index);
      const ValueId normed = norm(layer, "input_layernorm", x);
      x = attends[index] ? SelfAttention(layer.within("self_attn"), normed, model.heads, bias, Projected::kGated)
                               .norm_heads(model.norm_epsilon, /*offset=*/1)
                               .rotate(model.rotary)
                               .add_to(x, bias)
                         : delta_net(layer.within("linear_attn"), normed, delta, x);
      x = mlp(model, layer.within("mlp"), norm(layer, "post_attention_layernorm", x), x);
    }
    graph.predict(norm(graph.begin_head(), "norm", x));
  };
  return hybrid;
}

}  // namespace

Decoder qwen3_5(const Json& config) {
  return read_hybrid(config, "Qwen3_5ForCausalLM", {.intermediate = 12288, .kv_heads = 4},
                     [](const Decoder& model, const Layers& mlp, ValueId x, ValueId residual) {
                       return mlp.gated_mlp(x, model.intermediate, /*bias=*/false, residual);
                     });
}

Decoder qwen3_5_moe(const Json& config) {
  if (const Json dense = config["mlp_only_layers"]; dense.is_set() && !dense.items(kMaxCount).empty())
    dense.reject("every layer of this family has experts");
  const auto shared_width = count_or<int64_t>(config["shared_expert_intermediate_size"], 512, kMaxWidth);
  const auto mixture = [=](const Decoder& model, const Layers& mlp, ValueId x, ValueId residual) {
    x = mlp.graph.redistribute(x, Sharding::kShared);
    const Layers shared = mlp.within("shared_expert");
    const ValueId middle = shared.gated(x, shared_width, /*bias=*/false);
    const ValueId gate = Projection(mlp, {.inputs = model.hidden,
                                          .outputs = {{"shared_expert_gate", 1}},
                                          .sharding = Sharding::kShared,
                                          .plain = true})
                             .apply(x);
    // The gate is one number a token, so it can come before down_proj, where the values are narrowest.
    residual = shared.add_back("down_proj", ops::sigmoid_gate(mlp.graph, middle, gate), /*bias=*/false, residual);
    return expert_mlp(mlp, x, model.experts, model.names.experts, residual);
  };
  Decoder model = read_hybrid(config, "Qwen3_5MoeForCausalLM", {.hidden = 2048, .layers = 40, .kv_heads = 2}, mixture);
  read_experts(config, "num_experts", 256, 8, model);
  model.experts.intermediate = count_or<int64_t>(config["moe_intermediate_size"], 512, kMaxWidth);
  return model;
}

}  // namespace spillway::families

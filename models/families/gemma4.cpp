#include <fmt/core.h>
#include <cmath>
#include <map>

#include "models/families/families.h"
#include "models/hf/gemma_keys.h"
#include "models/layers/projection.h"
#include "runtime/ops/scale.h"

namespace spillway::families {
namespace {

struct Layer {
  AttentionShape heads;
  Rotary rotary;
  Projected projected = Projected::kSeparate;
  int lender = -1;  // The layer whose keys and values it takes.
  bool lends = false;
  int64_t intermediate = 0;
};

struct Gemma4 {
  std::vector<Layer> layers;
  int64_t layer_input = 0;  // The width of the input that the E models give each layer.
  bool bias = false;
  float cap = 0;
};

void read_heads(const Json& size, const Json& key_heads, AttentionShape& heads) {
  heads.head_size = count_or(size, heads.head_size, kMaxCount);
  if (key_heads.is_set()) heads.kv_heads = count_or(key_heads, 0, kMaxCount);
  if (heads.heads % heads.kv_heads != 0) key_heads.reject("it must divide num_attention_heads");
}

// The makers give the global layers' heads two keys of their own, and transformers writes them out layer by layer.
AttentionShape read_layer_heads(const Json& config, AttentionShape heads, int index) {
  const Json by_layer = config["per_layer_config"];
  if (!by_layer.exists() && heads.window == 0) {
    heads.head_size = 512;
    read_heads(config["global_head_dim"], config[is_on(config["attention_k_eq_v"]) ? "num_global_key_value_heads" : ""],
               heads);
  }
  for (const std::string& key : by_layer.keys()) {
    if (key.empty() || key.size() > 6 || key.find_first_not_of("0123456789") != std::string::npos)
      by_layer.reject("its keys must be the numbers of layers");
    if (std::stoi(key) != index) continue;
    const Json own = by_layer[key];
    for (const std::string& name : own.keys()) {
      if (name != "head_dim" && name != "num_key_value_heads") own[name].reject("only a layer's heads may differ");
    }
    read_heads(own["head_dim"], own["num_key_value_heads"], heads);
  }
  return heads;
}

std::vector<Layer> read_layers(const Json& config, const Decoder& model) {
  constexpr RopeDefaults kGlobal{1e6, R"({"rope_type": "proportional", "partial_rotary_factor": 0.25})"};
  const Json borrowing = config["num_kv_shared_layers"];
  const int64_t first_borrower = model.layers - (borrowing.is_set() ? borrowing.integer(0, model.layers - 1) : 0);
  std::vector<Layer> layers;
  std::map<bool, int> lenders;  // The last of each kind that has keys.
  for (int index = 0; index < model.layers; ++index) {
    Layer layer{.heads = read_layer_heads(config, model.attention(index), index), .intermediate = model.intermediate};
    const bool global = layer.heads.window == 0;
    layer.rotary =
        rotary_of(read_layer_rope(config, global ? "full_attention" : "sliding_attention", config[""],
                                  global ? kGlobal : RopeDefaults{}, layer.heads.head_size, model.max_positions));
    if (index < first_borrower) {
      lenders[global] = index;
      if (global && is_on(config["attention_k_eq_v"])) layer.projected = Projected::kKeysAsValues;
    } else {
      if (!lenders.contains(global))
        borrowing.reject(fmt::format("no earlier layer of its kind has keys for layer {}", index));
      Layer& lender = layers[layer.lender = lenders[global]];
      if (lender.heads.kv_heads != layer.heads.kv_heads || lender.heads.head_size != layer.heads.head_size)
        borrowing.reject(fmt::format("layers {} and {} have different heads", layer.lender, index));
      lender.lends = true;
      layer.projected = Projected::kQueries;
      if (is_on(config["use_double_wide_mlp"])) layer.intermediate *= 2;
    }
    layers.push_back(std::move(layer));
  }
  return layers;
}

ValueId project(const Layers& layers, const char* name, ValueId x, int64_t width) {
  return Projection(layers, {layers.graph.value(x).cols, {{name, width}}}).apply(x);
}

// Every layer's input, side by side.
ValueId layer_inputs(const Decoder& model, const Layers& body, ValueId embedded, int64_t width) {
  constexpr float kRootOfHalf = 0.70710678F;
  Graph& graph = body.graph;
  const int64_t all = model.layers * width;
  const ValueId table = graph.parameter({body.prefix + "embed_tokens_per_layer.weight", {model.vocabulary, all}},
                                        {0, model.init_deviation, model.padding_id}, Sharding::kRows);
  ValueId own = graph.redistribute(ops::embedding(graph, table, model.padding_id), Sharding::kReplicated);
  own = ops::scale(graph, own, embedding_scale(graph, width) * kRootOfHalf);
  // The projection is divided by the root of the hidden size before its norm, which is the same as a larger epsilon.
  const ValueId projected = project(body, "per_layer_model_projection", embedded, all);
  return ops::rms_norm(graph, projected, body.gain("per_layer_projection_norm", width),
                       model.norm_epsilon * static_cast<float>(model.hidden), {.scale = kRootOfHalf, .residual = own});
}

ValueId experts_beside(ValueId dense, const Decoder& model, const Layers& layer, ValueId x) {
  Graph& graph = layer.graph;
  dense = layer.rms_norm("post_feedforward_layernorm_1", dense, model.norm_epsilon);
  const Layers router = layer.within("router");
  const ValueId normed =
      ops::rms_norm(graph, x, graph.parameter({router.prefix + "scale", {model.hidden}}, {.mean = 1}),
                    model.norm_epsilon, {.scale = 1 / std::sqrt(static_cast<float>(model.hidden))});
  const ops::Routes chosen = route_by(router, "proj", normed, model.experts);
  const ValueId scales =
      graph.parameter({router.prefix + "per_expert_scale", {model.experts.count}}, {.mean = 1}, Sharding::kShared);
  const ops::Routes routes = ops::scale_routes(graph, chosen, scales);
  const ValueId mixed = apply_experts(layer, layer.rms_norm("pre_feedforward_layernorm_2", x, model.norm_epsilon),
                                      routes, model.experts, model.names.experts, kNoValue);
  return layer.rms_norm("post_feedforward_layernorm_2", mixed, model.norm_epsilon, {.residual = dense});
}

void define(const Gemma4& gemma4, const Decoder& model, DecoderGraph& builder) {
  Graph& graph = builder.body().graph;
  const float epsilon = model.norm_epsilon;
  const int64_t width = gemma4.layer_input;
  ValueId x = builder.embed(embedding_scale(graph, model.hidden));
  const ValueId inputs = width > 0 ? layer_inputs(model, builder.body(), x, width) : kNoValue;
  std::vector<ValueId> lent(model.layers, kNoValue);
  for (int index = 0; index < model.layers; ++index) {
    const Layer& form = gemma4.layers[index];
    const Layers layer = builder.begin_layer(index);
    SelfAttention attention(layer.within("self_attn"), layer.rms_norm("input_layernorm", x, epsilon), form.heads,
                            gemma4.bias, form.projected);
    attention.norm_heads(epsilon, /*offset=*/0, /*values_too=*/true).rotate(form.rotary);
    if (form.lends) lent[index] = attention.keys_and_values();
    if (form.lender >= 0) attention.borrow(lent[form.lender]);
    x = layer.rms_norm("post_attention_layernorm", attention.output(gemma4.bias), epsilon, {.residual = x});

    ValueId term = layer.within("mlp").gated_mlp(layer.rms_norm("pre_feedforward_layernorm", x, epsilon),
                                                 form.intermediate, /*bias=*/false, kNoValue, Gating::gelu());
    if (model.experts.count > 0) term = experts_beside(term, model, layer, x);
    x = layer.rms_norm("post_feedforward_layernorm", term, epsilon, {.residual = x});

    if (width > 0) {
      const ValueId gate = project(layer, "per_layer_input_gate", x, width);
      term =
          ops::glu(graph, ops::join(graph, gate, ops::columns(graph, inputs, {index * width, width})), Gating::gelu());
      term = project(layer, "per_layer_projection", term, model.hidden);
      x = layer.rms_norm("post_per_layer_input_norm", term, epsilon, {.residual = x});
    }
    x = ops::scale_by(graph, x, graph.constant({layer.prefix + "layer_scalar", {1}}, {.mean = 1}));
  }
  builder.predict(builder.begin_head().rms_norm("norm", x, epsilon), gemma4.cap);
}

// The unified models, such as the 12B, have neither experts nor inputs for each layer.
Decoder read_gemma4(const Json& config, bool unified) {
  if (const Json both = config["use_bidirectional_attention"]; both.is_set() && both.text() != "vision") {
    both.reject("only causal attention is implemented for this family");
  }
  Decoder model = read_gemma(config, unified ? "Gemma4UnifiedForCausalLM" : "Gemma4ForCausalLM", 262144, 30);
  if (unified && !config["max_position_embeddings"].exists()) model.max_positions = 262144;
  model.heads.scale = 1;
  model.windows = read_windows_but_every(config, model.layers, unified ? 1024 : 512, 6);
  model.windows.back() = 0;  // transformers makes the last layer global, whatever the config says.
  if (!unified && is_on(config["enable_moe_block"])) {
    for (const char* key : {"num_experts", "top_k_experts"})
      config[key].integer(1, kMaxCount);  // They have no default.
    read_experts(config, "num_experts", 0, 0, model, "top_k_experts");
    model.experts.intermediate = config["moe_intermediate_size"].integer(1, kMaxWidth);
    model.experts.gating = Gating::gelu();
    model.balance_loss = BalanceLoss{};
    model.names.experts.saved_fused = true;
  }
  const Json width = config["hidden_size_per_layer_input"];
  Gemma4 gemma4{read_layers(config, model), 0, is_on(config["attention_bias"]), read_logit_cap(config)};
  if (!unified) gemma4.layer_input = width.is_set() ? width.integer(0, kMaxCount) : (width.exists() ? 0 : 256);
  if (gemma4.layer_input > 0) {
    const Json rows = config["vocab_size_per_layer_input"];
    if (count_or<int64_t>(rows, 262144, kMaxWidth) != model.vocabulary) rows.reject("it must equal vocab_size");
    model.names.other_token_tables = {"model.embed_tokens_per_layer"};
  }
  model.define = std::bind_front(define, gemma4);
  return model;
}

}  // namespace

Decoder gemma4(const Json& config) { return read_gemma4(config, /*unified=*/false); }
Decoder gemma4_unified(const Json& config) { return read_gemma4(config, /*unified=*/true); }

}  // namespace spillway::families

// Granite 4's dense models, which transformers builds as hybrids that have neither Mamba layers nor experts.

#include "models/families/families.h"
#include "models/hf/decoder_keys.h"
#include "runtime/ops/scale.h"

namespace spillway::families {
namespace {

void refuse_hybrids(const Json& config, int layers) {
  if (const Json experts = config["num_local_experts"]; !experts.is_set() || experts.number() != 0)
    experts.reject("only this family's dense models are implemented, which have 0");
  const Json types = config["layer_types"];
  const std::vector<Json> items = types.items(layers);
  if (std::ssize(items) != layers) types.reject("it must have an item for each layer");
  for (const Json& type : items) {
    if (type.text() != "attention" && type.text() != "full_attention") type.reject("Mamba layers are not implemented");
  }
}

}  // namespace

Decoder granite4(const Json& config) {
  Decoder dense = granite(config);
  refuse_hybrids(config, dense.layers);
  dense.architecture = "GraniteMoeHybridForCausalLM";
  const auto width = count_or<int64_t>(config["shared_intermediate_size"], 1024, kMaxWidth);
  const bool rotates = config["position_embedding_type"].is_set() && config["position_embedding_type"].text() == "rope";
  const float embedding_factor = positive_or(config["embedding_multiplier"], 1);
  const float residual_factor = positive_or(config["residual_multiplier"], 1);
  const float logit_factor = 1 / positive_or(config["logits_scaling"], 1);
  const bool bias = is_on(config["attention_bias"]);

  dense.define = [=](const Decoder& model, DecoderGraph& graph) {
    ValueId x = graph.embed(embedding_factor);
    for (int index = 0; index < model.layers; ++index) {
      const Layers layer = graph.begin_layer(index);
      SelfAttention attention(layer.within("self_attn"), layer.rms_norm("input_layernorm", x, model.norm_epsilon),
                              model.heads, bias);
      if (rotates) attention.rotate(model.rotary);
      x = ops::scale(layer.graph, attention.output(bias), residual_factor, x);
      const Layers mlp = layer.within("shared_mlp");
      ValueId term = mlp.widen(layer.rms_norm("post_attention_layernorm", x, model.norm_epsilon),
                               {{"input_linear", 2 * width, {width, width}}}, /*bias=*/false, Recompute::kMlp);
      term = mlp.narrow("output_linear", ops::glu(layer.graph, term), model.hidden, /*bias=*/false);
      x = ops::scale(layer.graph, term, residual_factor, x);
    }
    graph.predict(graph.begin_head().rms_norm("norm", x, model.norm_epsilon, {.scale = logit_factor}));
  };
  return dense;
}

}  // namespace spillway::families

#include "models/hf/experts_config.h"

#include <fmt/core.h>

#include <algorithm>
#include <numeric>

#include "models/hf/config_values.h"
#include "runtime/kernels/routing.h"

namespace spillway {
namespace {

void drop_dense_layers(const Json& config, std::vector<int>& layers) {
  const int step = count_or(config["decoder_sparse_step"], 1, kMaxCount);
  std::erase_if(layers, [step](int layer) { return (layer + 1) % step != 0; });
  const Json dense = config["mlp_only_layers"];
  if (!dense.is_set()) return;
  for (const Json& layer : dense.items(kMaxCount)) std::erase(layers, layer.integer(0, kMaxCount));
}

}  // namespace

ExpertsConfig read_experts(const Json& config, Experts family, const DecoderConfig& decoder) {
  if (family == Experts::kNone) return {};
  const bool mixtral = family == Experts::kMixtral;
  if (const Json jitter = config["router_jitter_noise"]; mixtral && jitter.is_set() && jitter.number() != 0) {
    jitter.reject("router jitter is not implemented, so set it to 0 to train without it");
  }
  const Json count = aliased(config, "num_local_experts", "num_experts");
  const Json top_k = config["num_experts_per_tok"];
  ExpertsConfig experts{.count = count_or(count, mixtral ? 8 : 128, kMostExperts),
                        .top_k = count_or(top_k, mixtral ? 2 : 8, kMostExpertsAToken),
                        .intermediate = mixtral ? decoder.intermediate
                                                : count_or<int64_t>(config["moe_intermediate_size"], 768, kMaxWidth),
                        .normalise = mixtral || is_on(config["norm_topk_prob"]),
                        .balance_weight = magnitude_or(config["router_aux_loss_coef"], 0.001F),
                        .mixtral_names = mixtral,
                        .layers = std::vector<int>(decoder.layers)};
  if (experts.top_k > experts.count) {
    top_k.reject(fmt::format("a token cannot go to {} of {} experts", experts.top_k, experts.count));
  }
  std::iota(experts.layers.begin(), experts.layers.end(), 0);
  if (!mixtral) drop_dense_layers(config, experts.layers);
  return experts;
}

}  // namespace spillway

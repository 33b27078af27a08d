#include "models/adapters/peft_config.h"

#include <algorithm>
#include <array>
#include <nlohmann/json.hpp>
#include <string_view>

#include "models/adapters/targets.h"
#include "runtime/base/error.h"

namespace spillway {
namespace {

constexpr int64_t kMostItems = 1 << 20;
constexpr int kDefaultRankAndAlpha = 8;

// Those that are read here, and those that change neither what an adapter computes nor how it is trained.
constexpr auto kKnownKeys = std::to_array<std::string_view>({"peft_type",
                                                             "task_type",
                                                             "base_model_name_or_path",
                                                             "revision",
                                                             "r",
                                                             "lora_alpha",
                                                             "lora_dropout",
                                                             "use_rslora",
                                                             "target_modules",
                                                             "target_parameters",
                                                             "exclude_modules",
                                                             "layers_to_transform",
                                                             "layers_pattern",
                                                             "rank_pattern",
                                                             "alpha_pattern",
                                                             "modules_to_save",
                                                             "ensure_weight_tying",
                                                             "trainable_token_indices",
                                                             "bias",
                                                             "init_lora_weights",
                                                             "auto_mapping",
                                                             "inference_mode",
                                                             "peft_version",
                                                             "fan_in_fan_out",
                                                             "megatron_core",
                                                             "qalora_group_size",
                                                             "eva_config",
                                                             "modules_to_tie",
                                                             "runtime_config",
                                                             "unsloth_training_method",
                                                             "unsloth_load_in_4bit"});

constexpr const char* kRemedy = "merge the adapter with PEFT, and give the result as --model";

bool is_off(const Json& value) { return !value.is_set() || value.value() == false || value.value().empty(); }

void require_one_of(const Json& value, const nlohmann::json& accepted, std::string_view why) {
  if (value.is_set() && std::ranges::count(accepted, value.value()) == 0)
    value.reject(fmt::format("{}; {}", why, kRemedy));
}

std::regex expression(const Json& where, const std::string& text) try {
  constexpr size_t kLongest = 4096;  // The library recurses over it.
  if (text.size() > kLongest) where.reject("that regular expression is too long");
  return std::regex(text);
} catch (const std::regex_error&) {
  where.reject("its regular expression cannot be read; write the modules' names instead");
}

bool ends_in(const std::string& name, const std::string& parts) { return name == parts || name.ends_with("." + parts); }

// A list holds the last parts of names, and a text is a regular expression for the whole.
bool is_among(const Json& chosen, const std::string& module) {
  if (!chosen.is_set()) return false;
  if (chosen.value().is_string())
    return chosen.text() == kAllLinear || std::regex_match(module, expression(chosen, chosen.text()));
  return std::ranges::any_of(chosen.items(kMostItems), [&](const Json& item) { return ends_in(module, item.text()); });
}

}  // namespace

PeftConfig::PeftConfig(const std::filesystem::path& file) : config_(Json::read(file)) {
  if (config_["peft_type"].text() != "LORA")
    config_["peft_type"].reject(fmt::format("only LORA is trained; {}", kRemedy));
  require_one_of(config_["task_type"], {"CAUSAL_LM"}, "only language models are trained");
  require_one_of(config_["bias"], {"none"}, "biases are not trained with an adapter");
  require_one_of(config_["init_lora_weights"], {true, false, "gaussian", "eva", "orthogonal"},
                 "PEFT changes the base or the training for that start, and Spillway does not");
  for (const std::string& key : config_.keys()) {
    if (std::ranges::count(kKnownKeys, key) > 0 || is_off(config_[key])) continue;
    config_[key].reject(fmt::format("Spillway does not do that; {}", kRemedy));
  }
  ranks_ = patterns_in(config_["rank_pattern"]);
  alphas_ = patterns_in(config_["alpha_pattern"]);
}

PeftConfig::Patterns PeftConfig::patterns_in(const Json& object) {
  Patterns patterns;
  for (const std::string& key : object.keys())
    patterns.emplace_back(expression(object[key], fmt::format(R"((.*\.)?({}))", key)), object[key]);
  return patterns;
}

Json PeftConfig::value_for(const std::string& target, const Patterns& patterns, const char* otherwise) const {
  const auto found =
      std::ranges::find_if(patterns, [&](const auto& one) { return std::regex_match(target, one.first); });
  return found == patterns.end() ? config_[otherwise] : found->second;
}

int64_t PeftConfig::rank_of(const std::string& target) const {
  const Json rank = value_for(target, ranks_, "r");
  return rank.exists() ? rank.integer(1, 4096) : kDefaultRankAndAlpha;
}

double PeftConfig::alpha_of(const std::string& target) const {
  const Json alpha = value_for(target, alphas_, "lora_alpha");
  if (alpha.exists() && !(alpha.number() >= 1e-6 && alpha.number() <= 1e6)) alpha.reject("it must be from 1e-6 to 1e6");
  return alpha.exists() ? alpha.number() : kDefaultRankAndAlpha;
}

Lora PeftConfig::lora() const {
  const Json dropout = config_["lora_dropout"];
  if (dropout.is_set() && !(dropout.number() >= 0 && dropout.number() <= 0.99))
    dropout.reject("it must be from 0 to 0.99");
  return {.rank = rank_of(""),
          .alpha = alpha_of(""),
          .rank_stabilised = config_["use_rslora"].is_set() && config_["use_rslora"].boolean(),
          .dropout = dropout.is_set() ? dropout.number() : 0};
}

bool PeftConfig::is_in_chosen_layer(const std::string& module) const {
  const Json chosen = config_["layers_to_transform"];
  if (!chosen.is_set() || chosen.value().empty()) return true;
  const size_t digits = module.find_first_of("0123456789", module.find('.'));
  if (digits == std::string::npos) return false;
  // A single number counts as a list of one.
  return std::ranges::count(chosen.value(), nlohmann::json(std::strtoll(&module[digits], nullptr, 10))) > 0;
}

bool PeftConfig::targets(const std::string& module) const {
  return is_among(config_["target_modules"], module) && !is_among(config_["exclude_modules"], module) &&
         is_in_chosen_layer(module);
}

bool PeftConfig::saves(const std::string& tensor) const {
  const Json saved = config_["modules_to_save"];
  return saved.is_set() && std::ranges::any_of(saved.items(kMostItems), [&](const Json& item) {
           return ("." + tensor).find("." + item.text() + ".") != std::string::npos;
         });
}

bool PeftConfig::keeps_tying() const { return !is_off(config_["ensure_weight_tying"]); }

std::vector<int32_t> PeftConfig::tokens_of(const std::string& table) const {
  const Json all = config_["trainable_token_indices"];
  Json list = all;
  if (all.is_set() && all.value().is_object()) {
    for (const std::string& key : all.keys()) {
      if (ends_in(table, key)) list = all[key];
    }
  }
  std::vector<int32_t> tokens;
  for (const Json& token : list.items(kMostItems)) tokens.push_back(static_cast<int32_t>(token.integer(0, INT32_MAX)));
  return tokens;
}

std::string PeftConfig::base() const {
  return config_["base_model_name_or_path"].is_set() ? config_["base_model_name_or_path"].text() : "";
}

std::string PeftConfig::revision() const { return config_["revision"].is_set() ? config_["revision"].text() : ""; }

}  // namespace spillway

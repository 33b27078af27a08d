#include "optim/session/lora_settings.h"

#include <nlohmann/json.hpp>

#include "models/adapters/targets.h"
#include "optim/session/setting_table.h"

namespace spillway {
namespace {

constexpr int64_t kMostItems = 1 << 20;

std::vector<std::string> texts_of(const Json& list) {
  std::vector<std::string> texts;
  for (const Json& item : list.items(kMostItems)) texts.push_back(item.text());
  return texts;
}

void take_over(Settings& settings, const Lora& started) {
  const auto require = [](const char* flag, bool agrees, const auto& theirs) {
    if (!agrees) refuse("{} does not go with the adapter of --init-from, which has {}; leave it out", flag, theirs);
  };
  require("--lora-rank", settings.lora_rank == 0 || settings.lora_rank == started.rank, started.rank);
  require("--lora-rslora", !settings.lora_rslora || started.rank_stabilised, "the usual scale");
  require("--lora-alpha", settings.lora_alpha.value_or(started.alpha) == started.alpha, started.alpha);
  settings.lora_rank = started.rank;
  settings.lora_alpha = started.alpha;
  settings.lora_rslora = started.rank_stabilised;
  settings.lora_dropout = settings.lora_dropout.value_or(started.dropout);
  for (const std::string& target : started.targets) settings.lora_target.push_back(target);
  for (const std::string& module : started.whole_modules) settings.lora_modules_to_save.push_back(module);
}

}  // namespace

std::string describe_started(const Lora& started) {
  return nlohmann::json{{"rank", started.rank},
                        {"alpha", started.alpha},
                        {"targets", started.targets},
                        {"tokens", started.tokens},
                        {"only_table", started.only_table},
                        {"rslora", started.rank_stabilised},
                        {"dropout", started.dropout},
                        {"modules_to_save", started.whole_modules}}
      .dump();
}

Lora started_adapter(const Identity& recorded) {
  if (!recorded.contains(kStartedAdapter)) return {};
  const Json started = Json::parse(recorded.at(kStartedAdapter), "the run's recorded adapter");
  Lora lora{.rank = started["rank"].integer(1, 4096),
            .alpha = started["alpha"].positive(),
            .targets = texts_of(started["targets"]),
            .only_table = started["only_table"].text(),
            .rank_stabilised = started["rslora"].boolean(),
            .dropout = started["dropout"].number(),
            .whole_modules = texts_of(started["modules_to_save"])};
  for (const Json& token : started["tokens"].items(kMostItems))
    lora.tokens.push_back(static_cast<int32_t>(token.integer(0, INT32_MAX)));
  return lora;
}

Lora trained_adapter(const Identity& recorded) {
  if (!recorded.contains("lora-rank") || recorded.at("lora-rank") == "0") return {};
  const Settings settings = recorded_lora_settings(recorded);
  const Lora started = started_adapter(recorded);
  Lora lora = lora_of(settings, {}, started.tokens);
  lora.only_table = started.only_table;
  return lora;
}

void complete_lora_settings(Settings& settings, const Lora& started) {
  if (started.rank > 0) take_over(settings, started);
  if (settings.merge && settings.no_merge) refuse("--merge and --no-merge contradict each other; leave out one");
  if (settings.lora_rank == 0) {
    for (const auto& [key, value] : shown_settings(settings, Constancy::kFree)) {
      const bool given = value != "0" && value != "off" && value != kLeftOut;
      if (given && (key.starts_with("lora-") || key == "no-merge")) {
        refuse("--{} and the other flags of LoRA need --lora-rank, such as 16", key);
      }
    }
    return;
  }
  settings.lora_alpha = settings.lora_alpha.value_or(2 * settings.lora_rank);
  settings.lr = settings.lr.value_or(2e-4);
  settings.lora_target = split_lists(settings.lora_target);
  settings.lora_modules_to_save = split_lists(settings.lora_modules_to_save);
}

Lora lora_of(const Settings& settings, const TensorNames& names, std::vector<int32_t> tokens) {
  if (settings.lora_rank == 0) return {};
  Lora lora{.rank = settings.lora_rank,
            .alpha = settings.lora_alpha.value_or(0),
            .targets = settings.lora_target,
            .tokens = std::move(tokens),
            .rank_stabilised = settings.lora_rslora,
            .dropout = settings.lora_dropout.value_or(0)};
  // A tied head has no tensor of its own, so naming it names the embedding.
  for (const std::string& glob : settings.lora_modules_to_save) {
    const bool names_head = names.tied && Lora{.whole_modules = {glob}}.owns(names.head + ".weight");
    if (names_head) lora.whole_modules.push_back(names.embedding);
    if (!names_head || !names_module(glob, names.head)) lora.whole_modules.push_back(glob);
  }
  return lora;
}

Settings recorded_lora_settings(const Identity& recorded) {
  Settings settings;
  for (const Setting& setting : setting_table(settings)) {
    const std::string key = setting.key();
    const auto found = recorded.find(key);
    if (found == recorded.end() || found->second == setting.option.show()) continue;
    if (!key.starts_with("lora-") && key != "base-dtype" && key != "precision") continue;
    setting.option.read(setting.option.kind == Option::Kind::kToggle ? "true" : found->second);
  }
  complete_lora_settings(settings, {});
  return settings;
}

}  // namespace spillway

#include "optim/run/run_settings.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "models/adapters/lora.h"
#include "models/hf/config.h"
#include "runtime/base/hash.h"

namespace spillway {
namespace {

std::string on_or_off(bool on) { return on ? "on" : "off"; }

std::string exactly(double number) { return fmt::format("{}", number); }

// The config and a sample of the weights, so that the folder may move but not become another model's.
std::string model_fingerprint(const Blueprint& blueprint, const TensorSource& weights) {
  constexpr size_t kTensors = 16;
  constexpr int64_t kElements = 64;
  Hash hash;
  hash.add(read_config_file(blueprint.model_folder()).value().dump());
  std::vector<TensorInfo> tensors = without_adapters(blueprint.step().graph().tensors());
  std::ranges::sort(tensors, {}, &TensorInfo::name);
  for (size_t sample = 0; sample < kTensors && !blueprint.options().from_scratch; ++sample) {
    const TensorInfo& tensor = tensors[sample * tensors.size() / kTensors];
    std::vector<float> values(std::min(kElements, element_count(tensor.shape)));
    weights.read(tensor.name, 0, values);
    for (const float value : values) hash.add(bits_of(value));
  }
  return fmt::format("the model with fingerprint {:016x}", hash.value());
}

std::string frozen_set(const Graph& graph) {
  std::vector<std::string> names;
  for (const Parameter& parameter : graph.parameters()) {
    if (parameter.trainable) continue;
    for (const TensorInfo& part : parameter.parts) names.push_back(part.name);
  }
  if (names.size() <= 1) return names.empty() ? "nothing" : names[0];
  std::ranges::sort(names);
  Hash hash;
  for (const std::string& name : names) hash.add(name.size()).add(name);
  return fmt::format("{} and {} more (fingerprint {:016x})", names[0], names.size() - 1, hash.value());
}

std::string lora_targets(std::vector<std::string> globs) {
  std::ranges::sort(globs);
  std::string text;
  for (const std::string& glob : globs) text += (text.empty() ? "" : " ") + glob;
  return text.empty() ? "left out" : text;
}

}  // namespace

RunSettings run_settings(const Blueprint& blueprint, const Dataset& data, const TensorSource& weights) {
  constexpr std::array kSchedules = {"constant", "linear", "cosine"};
  constexpr std::array kMoments = {"none", "fp32", "bf16", "int8"};
  const Settings& o = blueprint.options();
  return {{"model", model_fingerprint(blueprint, weights)},
          {"freeze", frozen_set(blueprint.step().graph())},
          {"lora-rank", std::to_string(o.lora_rank)},
          {"lora-alpha", exactly(o.lora_alpha.value_or(0))},
          {"lora-target", lora_targets(o.lora_target)},
          {"data", fmt::format("{} rows with fingerprint {}", data.stats().rows, data.fingerprint())},
          {"eval-split", exactly(o.eval_split.value_or(0))},
          {"seq-len", std::to_string(blueprint.step().sequence_length())},
          {"batch", std::to_string(o.batch)},
          {"no-pack", on_or_off(o.no_pack)},
          {"no-shuffle", on_or_off(o.no_shuffle)},
          {"seed", std::to_string(o.seed)},
          {"optimizer", o.optimizer == OptimizerKind::kSgd ? "sgd" : "adamw"},
          {"lr", exactly(o.lr.value_or(0))},
          {"lr-schedule", kSchedules.at(static_cast<size_t>(o.lr_schedule))},
          {"warmup", o.warmup ? std::to_string(*o.warmup) : "left out"},
          {"adam-beta1", exactly(o.adam_beta1)},
          {"adam-beta2", exactly(o.adam_beta2)},
          {"adam-eps", exactly(o.adam_eps)},
          {"weight-decay", exactly(o.weight_decay)},
          {"max-grad-norm", exactly(o.max_grad_norm)},
          {"norm-type", exactly(o.norm_type)},
          {"precision", std::string(name_of(blueprint.step().format().weights))},
          {"no-master-weights", on_or_off(o.no_master_weights)},
          {"moments", kMoments.at(static_cast<size_t>(o.moments))}};
}

RunSettings with_length(RunSettings settings, const Settings& options, int64_t total_steps) {
  if (options.lr_schedule != LearningRateShape::kConstant) settings["steps"] = std::to_string(total_steps);
  return settings;
}

void require_same_on_ranks(World& world, std::string_view what, const std::string& value) {
  const std::vector<std::string> all = world.all_gather(value);
  const auto other = std::ranges::find_if(all, [&](const std::string& theirs) { return theirs != all.front(); });
  if (other == all.end()) return;
  refuse("the ranks differ: {} is {} on rank 0, and {} on rank {}; give all the same flags and files", what,
         all.front(), *other, other - all.begin());
}

void require_ranks_agree(const Blueprint& blueprint, RunSettings settings, const std::string& evaluation_data) {
  const Settings& o = blueprint.options();
  for (const auto& [name, value] : {std::pair("steps", o.steps),
                                    {"epochs", o.epochs},
                                    {"stop-after", o.stop_after},
                                    {"save-every", o.save_every},
                                    {"eval-every", o.eval_every}}) {
    settings[name] = value ? std::to_string(*value) : "left out";
  }
  settings["eval-data"] = evaluation_data;
  settings["loss-scale"] = exactly(o.loss_scale);
  for (const auto& [name, value] : settings) require_same_on_ranks(blueprint.world(), "--" + name, value);
}

std::vector<std::string> changed_settings(const RunSettings& before, const RunSettings& now) {
  std::vector<std::string> names;
  for (const auto& [name, value] : now) {
    if (before.contains(name) && before.at(name) != value) names.push_back(name);
  }
  return names;
}

std::string describe_change(const std::string& name, const RunSettings& before, const RunSettings& now) {
  return fmt::format("--{} was {} and is now {}", name, before.at(name), now.at(name));
}

}  // namespace spillway

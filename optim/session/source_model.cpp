#include "optim/session/source_model.h"

#include <fmt/format.h>
#include <fnmatch.h>

#include <algorithm>
#include <set>

#include "chunks/checkpoint/reader.h"
#include "chunks/checkpoint/series.h"
#include "chunks/state/random_weights.h"
#include "models/adapters/companions.h"
#include "models/adapters/peft_adapter.h"
#include "models/adapters/untied_head.h"
#include "models/hf/added_tokens.h"
#include "models/hf/chat_files.h"
#include "models/hf/config.h"
#include "models/hf/config_values.h"
#include "models/hf/language_model.h"
#include "models/hf/precast_base.h"
#include "models/hf/quantised_base.h"
#include "models/hf/quantization.h"
#include "optim/data/hub.h"
#include "optim/session/lora_settings.h"
#include "runtime/ops/fp8_products.h"

namespace spillway {
namespace {

bool matches(const std::string& glob, const std::string& name) { return fnmatch(glob.c_str(), name.c_str(), 0) == 0; }

bool is_named(const std::vector<std::string>& globs, const std::string& tensor) {
  const std::optional<std::string> table = table_changed_by(tensor);
  return std::ranges::any_of(
      globs, [&](const auto& glob) { return matches(glob, tensor) || (table && matches(glob, *table + ".weight")); });
}

void check_frozen(const Graph& graph, const std::vector<std::string>& globs) {
  const std::vector<TensorInfo> tensors = graph.tensors();
  for (const std::string& glob : globs) {
    if (std::ranges::none_of(tensors, [&](const TensorInfo& tensor) { return matches(glob, tensor.name); })) {
      refuse("--freeze '{}' matches no tensor; their names are like {}", glob, tensors[tensors.size() / 2].name);
    }
  }
}

Json recorded_value(const Identity& recorded, const std::string& key) {
  return Json::parse(recorded.at(key), fmt::format("the run's recorded {}", key));
}

bool holds_checkpoint(const std::filesystem::path& folder) try {
  find_checkpoint(folder);
  return true;
} catch (const Refusal&) {
  return false;
}

// Weights from a checkpoint have learned to stop where its chats ended, whatever this run's data is.
std::vector<int32_t> learned_stop_tokens(const std::filesystem::path& start) {
  try {
    return stop_tokens(ModelFiles(find_checkpoint(start) / kModelFolder).json(kGenerationFile));
  } catch (const Refusal&) {
    return {};  // There is no checkpoint yet, or the resume will say what is wrong with it.
  }
}

}  // namespace

std::vector<int32_t> recorded_lora_tokens(const Identity& recorded) {
  std::vector<int32_t> tokens;
  if (!recorded.contains(kLoraTokens)) return tokens;
  for (const Json& token : recorded_value(recorded, kLoraTokens).items(kMaxWidth)) {
    tokens.push_back(static_cast<int32_t>(token.integer(tokens.empty() ? 0 : tokens.back() + 1, kMaxWidth)));
  }
  return tokens;
}

SourceModel::SourceModel(const Settings& settings, bool with_weights, Notify notify, const Identity& earlier)
    : from_scratch_(settings.from_scratch),
      adapted_(settings.lora_rank > 0),
      seed_(settings.seed),
      notify_(std::move(notify)),
      given_name_(settings.model) {
  if (settings.model.empty()) refuse("--model is needed: a Hugging Face folder or hub name");
  const bool loads = with_weights && !from_scratch_;
  const ResolvedModel resolved = resolve_model(settings.model, settings.revision, loads, notify_);
  stored_files_.emplace(resolved.folder);
  revision_ = resolved.commit;
  name_ = revision_.empty() ? stored_files_->location().string() : settings.model;
  stored_vocabulary_ = read_model_config(stored_files_->config()).vocabulary;
  added_tokens_ = added_token_ids(*stored_files_);
  if (loads) weights_ = std::make_shared<WeightFiles>(resolved.folder, stored_files_->config(), notify_);

  const bool starts_from_adapter = earlier.empty() && is_peft_adapter(settings.init_from);
  // A plan may be made before the checkpoint is there.
  const bool starts_from_checkpoint = earlier.empty() && !settings.init_from.empty() && !starts_from_adapter &&
                                      (with_weights || holds_checkpoint(settings.init_from));
  rows_are_settled_ = starts_from_checkpoint || !earlier.empty();
  const Identity recorded =
      starts_from_checkpoint ? CheckpointReader(find_checkpoint(settings.init_from), {}).record().settings : earlier;
  started_ = starts_from_checkpoint ? trained_adapter(recorded) : started_adapter(recorded);
  untied_ = recorded.contains(kUntiedHead);
  if (starts_from_adapter) take_adapter(settings.init_from);
  adapted_ |= started_.rank > 0;
  choose_rows(recorded);
  if (with_weights && rows_are_settled_) {
    add_stop_tokens(*files_, learned_stop_tokens(starts_from_checkpoint ? settings.init_from : settings.out));
  }
  if (starts_from_adapter) add_stop_tokens_of(settings.init_from, *files_);
  if (!settings.chat_template.empty()) set_chat_template(*files_, read_text(settings.chat_template, kMaxJsonBytes));
}

SourceModel::SourceModel(const Settings& settings, ModelConfig own)
    : from_scratch_(true), adapted_(settings.lora_rank > 0), seed_(settings.seed), config_(std::move(own)) {}

void SourceModel::take_adapter(const std::filesystem::path& folder) {
  const PeftAdapter adapter(folder, read_model_config(stored_files_->config()));
  started_ = adapter.lora();
  untied_ = adapter.unties();
  if (untied_) notify_("The adapter does not keep the head tied to the embedding, so the merged model will have both.");
}

void SourceModel::choose_rows(const Identity& recorded) {
  int64_t vocabulary = rows_are_settled_ ? stored_vocabulary_ : vocabulary_for(added_tokens_, stored_vocabulary_);
  if (recorded.contains(kGrownVocabulary)) {
    vocabulary = std::max(vocabulary, recorded_value(recorded, kGrownVocabulary).integer(1, kMaxWidth));
  }
  files_ = with_vocabulary(from_scratch_ ? language_model_of(*stored_files_) : *stored_files_, stored_vocabulary_,
                           vocabulary);
  if (untied_) files_ = with_untied_head(*files_);
  config_ = read_model_config(files_->config());
  if (adapted_) lora_tokens_ = rows_are_settled_ ? recorded_lora_tokens(recorded) : started_.tokens;
  if (!rows_are_settled_ && !lora_tokens_.empty() && lora_tokens_.back() >= vocabulary) {
    refuse("the adapter trains token {}, and the model has {}; put the adapter's tokenizer into the folder of --model",
           lora_tokens_.back(), vocabulary);
  }
  std::erase_if(lora_tokens_,
                [&](int32_t token) { return token >= (rows_are_settled_ ? vocabulary : stored_vocabulary_); });
  if (rows_are_settled_ || vocabulary == stored_vocabulary_) return;
  for (int64_t token = stored_vocabulary_; adapted_ && token < vocabulary; ++token)
    lora_tokens_.push_back(static_cast<int32_t>(token));
  notify_(fmt::format("The embedding grows from {} to {} rows, for the tokens that were added to the tokenizer.",
                      stored_vocabulary_, vocabulary));
}

const std::filesystem::path& SourceModel::folder() const {
  std::call_once(copied_, [&] { copy_.emplace(stored_files_.value()); });
  return copy_->path();
}

std::string SourceModel::as_given(std::string message) const {
  if (!copy_) return message;
  const std::string& copy = copy_->path().native();
  for (size_t at = 0; (at = message.find(copy, at)) != std::string::npos; at += given_name_.size()) {
    message.replace(at, copy.size(), given_name_);
  }
  return message;
}

void SourceModel::set_chat_tokens(const ChatTokens& tokens) {
  if (!files_) return;
  add_stop_tokens(*files_, tokens.ends_of_turn);
  if (!adapted_ || rows_are_settled_ || !weights_ || !config_.takes_adapters) return;
  std::vector<int32_t> used;
  std::ranges::set_union(tokens.markup, tokens.ends_of_turn, std::back_inserter(used));
  if (used.empty()) return;
  std::set<int32_t> trained(lora_tokens_.begin(), lora_tokens_.end());
  for (const std::string& table : config_.names.token_tables()) {
    const auto tensor = std::ranges::find(weights_->tensors(), table + ".weight", &TensorInfo::name);
    if (tensor == weights_->tensors().end()) continue;  // A head that the adapter has untied.
    for (const int32_t token : untrained_tokens(*weights_, *tensor, used, added_tokens_)) trained.insert(token);
  }
  if (const size_t more = trained.size() - lora_tokens_.size(); more > 0) {
    notify_(fmt::format("The model never learned {} of the chats' tokens, so their rows are trained with the adapter.",
                        more));
  }
  lora_tokens_.assign(trained.begin(), trained.end());
}

void SourceModel::complete_lora(Settings& settings) const { complete_lora_settings(settings, started_); }

Lora SourceModel::lora(const Settings& settings) const {
  Lora lora = lora_of(settings, config_.names, lora_tokens_);
  if (lora.tokens == started_.tokens) lora.only_table = started_.only_table;
  return lora;
}

float SourceModel::balance_weight(const Settings& settings) const {
  if (!config_.balance_loss) {
    if (settings.balance_loss > 0) refuse("--balance-loss is for experts, and this model has none; leave it out");
    return 0;
  }
  const bool added = config_.balance_loss->added || from_scratch_;
  return static_cast<float>(settings.balance_loss.value_or(added ? config_.balance_loss->coefficient : 0));
}

Graph SourceModel::graph(const Settings& settings, const Mesh& mesh, const Abilities& device) const {
  // A plan also tries other settings than the run's.
  const FineTuning tuning{lora(settings), balance_weight(settings)};
  if (tuning.lora.rank > 0 && !config_.takes_adapters) {
    refuse("--lora-rank works with Hugging Face models, not with {}; --freeze trains part of any model",
           config_.architecture);
  }
  const auto is_frozen = [globs = settings.freeze, lora = tuning.lora](const std::string& name) {
    return (lora.rank > 0 && !lora.owns(name)) || is_named(globs, name);
  };
  const Json stored_config = files_ ? files_->config() : Json::parse("{}", "the model");
  const BaseChoice base{settings.base_dtype, tuning.lora.rank > 0, from_scratch_};
  GraphOptions options{.type = *settings.precision,
                       .gradient_type = *settings.grad_dtype,
                       .mesh = mesh,
                       .is_frozen = is_frozen,
                       .device = device,
                       .deterministic = settings.deterministic,
                       .fp8_products = settings.matmul == MatmulKind::kFp8,
                       .codes_of = base_codes(base, stored_config, config_.names, weights_)};
  if (options.fp8_products) ops::require_fp8(device, options.type);
  if (precasts_base(settings)) options.codes_of = precast_codes(config_.graph(options, tuning));
  Graph graph = config_.graph(options, tuning);
  tuning.lora.check(graph.tensors());
  check_frozen(graph, settings.freeze);
  if (settings.base_dtype && !has_codes(graph)) {
    refuse("--base-dtype finds no frozen projection of {} that it can quantise; leave it out", config_.architecture);
  }
  return graph;
}

bool SourceModel::precasts_base(const Settings& settings) const {
  return settings.matmul == MatmulKind::kFp8 && settings.lora_rank > 0 && !settings.base_dtype &&
         (!files_ || read_quantization(files_->config()).codes == Codes::kPlain);
}

SourceModel::Weights SourceModel::open_weights(const Settings& settings, const Graph& graph) const {
  const std::vector<TensorInfo> tensors = graph.tensors();
  Weights weights;
  if (from_scratch_) {
    weights.source = std::make_shared<RandomWeights>(graph.parameters(), seed_);
    if (files_) weights.stored_type = configured_dtype(files_->config());
  } else {
    weights.files = weights_
                        ? weights_
                        : std::make_shared<WeightFiles>(stored_files_->location(), stored_files_->config(), notify_);
    weights.source = with_new_rows(weights.files, tensors);
    weights.stored_type = weights.files->stored_type();
    if (untied_) {
      weights.copies = copies_for_head(config_.names);
      weights.source = with_copies(weights.source, weights.copies);
    }
  }
  const std::shared_ptr<const TensorSource> base = weights.files ? weights.files : weights.source;
  weights.source = with_new_adapters(weights.source, tensors, seed_);
  weights.source = precasts_base(settings) ? with_precast_codes(weights.source, graph.type())
                                           : as_encoded(weights.source, base, graph);
  weights.quantised = has_codes(graph);
  if (!files_) return weights;
  weights.identity = identify(stored_files_->config(), weights.files.get(), graph.type());
  if (config_.vocabulary != stored_vocabulary_) weights.identity[kGrownVocabulary] = std::to_string(config_.vocabulary);
  if (!lora_tokens_.empty()) weights.identity[kLoraTokens] = fmt::format("[{}]", fmt::join(lora_tokens_, ", "));
  if (started_.rank > 0) weights.identity[kStartedAdapter] = describe_started(started_);
  if (untied_) weights.identity[kUntiedHead] = "on";
  return weights;
}

}  // namespace spillway

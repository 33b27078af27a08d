#pragma once

#include <filesystem>
#include <memory>

#include "models/model_config.h"
#include "optim/data/chat_tokens.h"
#include "optim/session/settings.h"

namespace spillway {

// The model that a run starts from: its files, its graph as the settings shape it, and its weights.
class SourceModel {
 public:
  // Finds or fetches --model. Without `with_weights` it needs only the config.
  SourceModel(const Settings& settings, bool with_weights, Notify notify);
  // A model that has no folder.
  SourceModel(const Settings& settings, ModelConfig own);

  // Its config, tokenizer and templates.
  const std::filesystem::path& folder() const { return folder_; }
  const ModelConfig& config() const { return config_; }
  std::string revision() const { return {}; }  // The commit of a hub model.

  // Call it before graph(), since it can decide what is trained.
  void set_chat_tokens(ChatTokens tokens) { chat_tokens_ = std::move(tokens); }

  // `settings` have their defaults filled in.
  Graph graph(const Settings& settings, const Mesh& mesh, const Abilities& device) const;

  struct Weights {
    std::unique_ptr<TensorSource> source;
    DType stored_type = DType::kFp32;
  };
  // The model's, checked, or random ones from the seed.
  Weights open_weights(const Graph& graph) const;

  // Tells models apart, wherever their folders lie.
  std::string fingerprint(const Graph& graph, const Weights& weights) const;

 private:
  bool from_scratch_;
  uint64_t seed_;
  Notify notify_;
  std::filesystem::path folder_;
  ModelConfig config_;
  ChatTokens chat_tokens_;
};

}  // namespace spillway

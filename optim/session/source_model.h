#pragma once

#include <filesystem>
#include <map>
#include <memory>
#include <mutex>

#include "models/hf/identity.h"
#include "models/model_config.h"
#include "optim/data/chat_tokens.h"
#include "optim/session/private_folder.h"
#include "optim/session/settings.h"

namespace spillway {

// Keys of an Identity, for a model whose tensors are not just the stored ones.
constexpr const char* kGrownVocabulary = "vocabulary";
constexpr const char* kLoraTokens = "lora-tokens";

std::vector<int32_t> recorded_lora_tokens(const Identity& recorded);

// The model that a run starts from: its files, its graph as the settings shape it, and its weights. It holds the files
// from the start, so their folder may be moved, deleted or edited.
class SourceModel {
 public:
  // Finds or fetches --model. Without `with_weights` it needs only the config. `earlier` are the settings that the run
  // recorded, if it is under way: it then keeps the tensors that it has, as a new one takes those of --init-from, which
  // may be a PEFT adapter.
  SourceModel(const Settings& settings, bool with_weights, Notify notify, const Identity& earlier = {});
  // A model that has no folder.
  SourceModel(const Settings& settings, ModelConfig own);

  // A private copy of its config, tokenizer and templates as they were, made by the first call.
  const std::filesystem::path& folder() const;
  // A message about that copy, as one about the folder or name that the user gave.
  std::string as_given(std::string message) const;

  // As exports get them: with the vocabulary, the chat template and the stop tokens of this run.
  const ModelFiles& files() const { return files_.value(); }
  const ModelConfig& config() const { return config_; }  // Its vocabulary has the tokenizer's added tokens.
  const std::string& name() const { return name_; }      // A hub name, or a path that holds from any folder.
  std::string revision() const { return revision_; }     // The commit of a hub model.

  // Call it before graph(), since it can decide what is trained.
  void set_chat_tokens(const ChatTokens& tokens);

  // Fills in the defaults of LoRA's settings, and what the adapter that the run started from says.
  void complete_lora(Settings& settings) const;

  // `settings` have their defaults filled in.
  Lora lora(const Settings& settings) const;
  Graph graph(const Settings& settings, const Mesh& mesh, const Abilities& device) const;
  // Whether the graph's codes, if any, are those of precast_base.h, and not of a quantised base.
  bool precasts_base(const Settings& settings) const;

  struct Weights {
    std::shared_ptr<const TensorSource> source;
    DType stored_type = DType::kFp32;
    std::shared_ptr<const WeightFiles> files;  // Null for random weights.
    Identity identity;                         // Tells models apart, wherever their folders lie.
    bool quantised = false;  // Some are held as codes, and `source` gives the values that those stand for.
    // The tensors of a head that an adapter has untied, and the stored ones that they start from.
    std::map<std::string, std::string> copies;

    DType type_of(const std::string& tensor) const {
      return files->type_of(copies.contains(tensor) ? copies.at(tensor) : tensor);
    }
  };
  // The model's, read once to see that they are finite, or random ones from the seed.
  Weights open_weights(const Settings& settings, const Graph& graph) const;

 private:
  void take_adapter(const std::filesystem::path& folder);
  void choose_rows(const Identity& recorded);
  float balance_weight(const Settings& settings) const;

  bool from_scratch_;
  bool adapted_;
  uint64_t seed_;
  Notify notify_;
  std::string given_name_;
  std::string name_;
  std::string revision_;
  std::optional<ModelFiles> stored_files_;
  std::optional<ModelFiles> files_;
  std::shared_ptr<const WeightFiles> weights_;
  ModelConfig config_;
  int64_t stored_vocabulary_ = 0;
  std::vector<int32_t> added_tokens_;
  std::vector<int32_t> lora_tokens_;
  Lora started_;         // As the PEFT adapter that the run started from, if any, had it.
  bool untied_ = false;  // That adapter trained a tied head apart from the embedding.
  bool rows_are_settled_ = false;
  mutable std::once_flag copied_;
  mutable std::optional<PrivateFolder> copy_;
};

}  // namespace spillway

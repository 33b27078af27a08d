#pragma once

#include <filesystem>
#include <map>
#include <memory>
#include <string>
#include <unordered_map>
#include <vector>

#include "models/adapters/peft.h"
#include "runtime/io/safetensors_reader.h"

namespace spillway {

class PeftConfig;

bool is_peft_adapter(const std::filesystem::path& folder);

// Tells adapters apart, wherever their folders lie.
uint64_t adapter_fingerprint(const std::filesystem::path& folder);

// What the folder says of its base. Only one that Spillway wrote has more than a name and a revision.
AdapterBase base_named_by(const std::filesystem::path& folder);

// A LoRA adapter that PEFT saved, in the terms of a model's graph. Its tensors say what it adapts.
class PeftAdapter {
 public:
  // Reads no values but those of tied tables. Refuses a key or a tensor that Spillway would not treat as PEFT does.
  PeftAdapter(const std::filesystem::path& folder, const ModelConfig& model);

  const Lora& lora() const { return lora_; }
  // Whether it trains the model's tied embedding or head without the other.
  bool unties() const { return unties_; }

  // Refuses unless each of its tensors is one of these, and those that it repeats of the base are the base's.
  void require_fit(const std::vector<TensorInfo>& tensors, const TensorSource& base) const;

  // `start`, but with the tensors that the adapter has. Rows of `tokens` that it lacks do not change. Both must outlive
  // the result.
  std::unique_ptr<TensorSource> over(const TensorSource& start, std::vector<int32_t> tokens) const;

 private:
  // Where one of the graph's tensors lies in the file.
  struct Place {
    const StoredTensor* stored = nullptr;
    Shape shape;
    int64_t expert = 0;
    int64_t experts = 1;
    std::vector<int32_t> tokens;  // Of its rows, if it is a table's changes.
  };

  class Names;
  class Source;

  void add_pair(const std::string& stem, const PeftConfig& config, const Names& names);
  void add_experts(const std::string& module, const StoredTensor& a, const StoredTensor& b, const PeftConfig& config,
                   const Names& names);
  void add_target(const std::string& projection, const std::string& theirs, const StoredTensor& a, int64_t experts,
                  const PeftConfig& config);
  void add_token_rows(const std::string& table, const StoredTensor& stored, const PeftConfig& config,
                      const Names& names);
  void settle_tying(const TensorNames& names, bool keeps_tying);
  void settle_tokens(const TensorNames& names);
  [[noreturn]] void reject(const std::string& tensor, std::string_view why) const;

  SafetensorsReader file_;
  Lora lora_;
  bool unties_ = false;
  std::map<std::string, Place> places_;
  std::map<std::string, const StoredTensor*> of_base_;
  std::map<std::string, std::string> targets_;  // Each projection, with what follows it in a target.
};

}  // namespace spillway

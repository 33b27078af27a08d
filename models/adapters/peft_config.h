#pragma once

#include <filesystem>
#include <regex>
#include <string>
#include <utility>
#include <vector>

#include "models/adapters/lora.h"
#include "runtime/io/json.h"

namespace spillway {

// An adapter_config.json. Reading it refuses, by its key, whatever Spillway would not do as PEFT does. Modules and
// parameters have the names that the adapter's file gives them.
class PeftConfig {
 public:
  explicit PeftConfig(const std::filesystem::path& file);

  Lora lora() const;  // Without targets, tokens or whole modules.
  int64_t rank_of(const std::string& target) const;
  double alpha_of(const std::string& target) const;

  bool targets(const std::string& module) const;
  bool saves(const std::string& tensor) const;  // Whether it lies in one of modules_to_save.
  bool keeps_tying() const;
  std::vector<int32_t> tokens_of(const std::string& table) const;  // In the order of their rows.

  std::string base() const;
  std::string revision() const;

 private:
  using Patterns = std::vector<std::pair<std::regex, Json>>;

  static Patterns patterns_in(const Json& object);
  Json value_for(const std::string& target, const Patterns& patterns, const char* otherwise) const;
  bool is_in_chosen_layer(const std::string& module) const;

  Json config_;
  Patterns ranks_;
  Patterns alphas_;
};

}  // namespace spillway

#pragma once

#include <filesystem>
#include <map>
#include <memory>
#include <string>

#include "runtime/io/file.h"
#include "runtime/io/json.h"

namespace spillway {

constexpr const char* kConfigFile = "config.json";

// Whether it names a licence, notice or use policy, such as LICENSE.txt, MODEL_LICENSE, Notice or "Use Policy.md".
bool states_terms(std::string name);

// Whether it says how a model that also sees or hears prepares its input.
bool configures_processor(std::string_view name);

// Whether an entry of a model's folder is part of its generation config, tokenizer, processor, templates or licence.
bool is_companion(const std::filesystem::path& name);

// A model folder but for its weights: config.json and the companions. They are read once and held, so nothing that
// happens to the folder later matters. Copies share the content.
class ModelFiles {
 public:
  // Refuses a folder that is not a model's, and a file that cannot be read.
  explicit ModelFiles(const std::filesystem::path& folder);

  // Where the folder is now, also if it was moved. Absolute and without links.
  std::filesystem::path location() const;

  Json config() const { return json(kConfigFile); }
  bool has(const std::string& name) const { return files_.contains(name); }
  std::string_view text(const std::string& name) const { return *files_.at(name); }
  Json json(const std::string& name) const;  // An empty object if there is no such file.
  std::vector<std::string> names() const;
  int64_t bytes() const;

  // These change only this object.
  void set(const std::string& name, std::string text);
  void erase(const std::string& name);  // A file, or a folder with all its files.

  // Durably, and in a form that transformers reads.
  void write_to(const std::filesystem::path& folder) const;

 private:
  std::shared_ptr<const File> folder_;
  std::map<std::string, std::shared_ptr<const std::string>> files_;
};

// The folder's config.json alone. Refuses a folder that is not a model's.
Json read_config_file(const std::filesystem::path& folder);

}  // namespace spillway

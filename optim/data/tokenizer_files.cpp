#include "optim/data/tokenizer_files.h"

#include <algorithm>
#include <map>
#include <nlohmann/json.hpp>
#include <utility>

#include "runtime/base/error.h"
#include "runtime/base/hash.h"
#include "runtime/io/file.h"
#include "runtime/io/json.h"

namespace spillway::data {
namespace {

namespace fs = std::filesystem;
using nlohmann::json;

// In the order in which they are preferred.
constexpr const char* kVocabularyFiles[] = {"tokenizer.json", "tokenizer.model",         "spiece.model", "vocab.json",
                                            "vocab.txt",      "sentencepiece.bpe.model", "tekken.json"};
constexpr size_t kVocabularyFilesOfVersion1 = 5;

bool is_file(const fs::path& path) {
  std::error_code ignored;
  return fs::is_regular_file(path, ignored);
}

fs::path vocabulary_file(const fs::path& folder) {
  for (const char* name : kVocabularyFiles) {
    if (!folder.empty() && is_file(folder / name)) return folder / name;
  }
  return {};
}

std::vector<fs::path> template_files(const fs::path& folder) {
  std::vector<fs::path> names = {"chat_template.jinja"};
  std::error_code ignored;
  for (const auto& entry : fs::directory_iterator(folder / "additional_chat_templates", ignored)) {
    names.push_back(entry.path().lexically_relative(folder));
  }
  std::ranges::sort(names);
  return names;
}

// Empty if there is no such file. The member `skipped`, at the top or one level down, is not kept.
json read_object(const fs::path& path, std::string_view skipped = {}) {
  if (!is_file(path)) return json::object();
  const auto keep = [&](int depth, json::parse_event_t event, const json& parsed) {
    if (depth > kMaxJsonDepth) refuse("{} is nested too deeply; check that it is the right file", path.string());
    return depth > 2 || event != json::parse_event_t::key || skipped.empty() || parsed.get<std::string>() != skipped;
  };
  json value = json::parse(read_text(path, kMaxJsonBytes), keep, false);
  // Python's JSON is wider, with words such as Infinity, and the tokenizer refuses what is wrong in its own time.
  return value.is_object() ? value : json::object();
}

using Tokens = std::map<int64_t, std::string>;

void add(Tokens& tokens, const json& id, const json& content) {
  if (id.is_number_integer() && content.is_string()) tokens.emplace(id.get<int64_t>(), content.get<std::string>());
}

const json& member(const json& object, const char* key) {
  static const json kNone = json::object();
  return object.contains(key) ? object[key] : kNone;
}

Tokens added_tokens(const fs::path& folder, const json& tokenizer) {
  Tokens tokens;
  for (const json& token : member(tokenizer, "added_tokens"))
    add(tokens, member(token, "id"), member(token, "content"));
  const json config = read_object(folder / "tokenizer_config.json");
  for (const auto& [id, token] : member(config, "added_tokens_decoder").items()) {
    add(tokens, json::parse(id, nullptr, false), member(token, "content"));
  }
  const json older = read_object(folder / "added_tokens.json");
  for (const auto& [content, id] : older.items()) add(tokens, id, content);
  return tokens;
}

}  // namespace

bool has_tokenizer(const fs::path& folder) { return !vocabulary_file(folder).empty(); }

uint64_t tokenizer_files_hash(const fs::path& folder) {
  if (!has_tokenizer(folder)) return 0;
  std::vector<fs::path> others = template_files(folder);
  others.insert(others.end(), {"merges.txt", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"});
  std::ranges::sort(others);
  std::vector<fs::path> names(kVocabularyFiles, kVocabularyFiles + kVocabularyFilesOfVersion1);
  names.insert(names.end(), others.begin(), others.end());
  Hash hash;
  for (const fs::path& name : names) {
    if (is_file(folder / name)) hash.add(name.string()).add(File::open(folder / name).hash());
  }
  if (const fs::path used = vocabulary_file(folder); std::ranges::count(names, used.filename()) == 0) {
    hash.add(File::open(used).hash());
  }
  return std::max<uint64_t>(hash.value(), 1);
}

uint64_t vocabulary_hash(const fs::path& folder) {
  if (!has_tokenizer(folder)) return 0;
  const json tokenizer = read_object(folder / "tokenizer.json", "merges");
  const json& vocabulary = member(member(tokenizer, "model"), "vocab");
  Tokens tokens = added_tokens(folder, tokenizer);
  if (vocabulary.is_object()) {
    for (const auto& [content, id] : vocabulary.items()) add(tokens, id, content);
  } else if (vocabulary.is_array()) {  // Of [piece, score], by id.
    for (size_t id = 0; id < vocabulary.size(); ++id) {
      if (!vocabulary[id].empty()) add(tokens, id, vocabulary[id].front());
    }
  }
  Hash hash;
  if (vocabulary.empty()) hash.add(File::open(vocabulary_file(folder)).hash());
  for (const auto& [id, content] : tokens) hash.add(id).add(content.size()).add(content);
  return std::max<uint64_t>(hash.value(), 1);
}

std::vector<int32_t> added_token_ids(const fs::path& folder) {
  std::vector<int32_t> ids;
  if (folder.empty()) return ids;
  for (const auto& [id, content] : added_tokens(folder, read_object(folder / "tokenizer.json", "model"))) {
    // Some vocabularies add runs of white space, which are text like any other.
    const bool is_space = content.find_first_not_of(" \t\r\n") == content.npos;
    if (!is_space && std::in_range<int32_t>(id)) ids.push_back(static_cast<int32_t>(id));
  }
  return ids;
}

std::string chat_template_text(const DataOptions& options) {
  if (!options.chat_template.empty()) return read_text(options.chat_template, kMaxJsonBytes);
  if (options.model_folder.empty()) return {};
  std::string text;
  for (const fs::path& name : template_files(options.model_folder)) {
    if (is_file(options.model_folder / name)) text += read_text(options.model_folder / name, kMaxJsonBytes);
  }
  for (const char* name : {"tokenizer_config.json", "chat_template.json"}) {
    if (!text.empty()) break;
    const json given = member(read_object(options.model_folder / name), "chat_template");
    if (!given.empty()) text = given.is_string() ? given.get<std::string>() : given.dump();
  }
  return text;
}

}  // namespace spillway::data

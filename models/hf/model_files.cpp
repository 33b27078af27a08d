#include "models/hf/model_files.h"

#include <algorithm>
#include <cctype>

#include "models/adapters/peft.h"
#include "runtime/base/error.h"

namespace spillway {
namespace {

namespace fs = std::filesystem;

constexpr int64_t kMaxCompanionBytes = kGiB;
constexpr std::string_view kNames[] = {
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "vocab.txt",
    "merges.txt",
    "tekken.json",
    "spiece.model",
    "sentencepiece.bpe.model",
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates",
};
constexpr std::string_view kProcessorNames[] = {"processor_config.json", "preprocessor_config.json",
                                                "video_preprocessor_config.json", "audio_tokenizer_config.json"};
constexpr std::string_view kTerms[] = {"license", "licence", "notice", "use_policy", "usage_policy", "copying"};
constexpr std::string_view kNotTerms[] = {".py",    ".bin", ".pt",  ".pth",     ".pkl",   ".safetensors", ".json",
                                          ".jsonl", ".csv", ".tsv", ".parquet", ".arrow", ".gz",          ".zst"};

void require_model_folder(const fs::path& folder) {
  std::error_code error;
  if (!fs::is_directory(folder, error)) {
    refuse("{} is not a folder; name the folder that holds {} and the weights", folder.string(), kConfigFile);
  }
  if (fs::symlink_status(folder / kConfigFile, error).type() == fs::file_type::not_found) {
    const bool adapter = fs::exists(folder / kAdapterConfigFile, error);
    refuse("{} has no {}; {}", folder.string(), kConfigFile,
           adapter ? "it holds an adapter, so give it as --init-from beside its base, or merge that into its base with "
                     "`spillway export`"
                   : "name a model folder in the Hugging Face format");
  }
}

}  // namespace

bool states_terms(std::string name) {
  for (char& c : name) c = c == '-' || c == ' ' ? '_' : static_cast<char>(std::tolower(static_cast<unsigned char>(c)));
  return !name.starts_with('.') &&
         std::ranges::none_of(kNotTerms, [&](std::string_view end) { return name.ends_with(end); }) &&
         std::ranges::any_of(kTerms, [&](std::string_view word) { return name.find(word) != std::string::npos; });
}

bool configures_processor(std::string_view name) { return std::ranges::count(kProcessorNames, name) > 0; }

bool is_companion(const fs::path& name) {
  const std::string_view text = name.native();
  return std::ranges::count(kNames, text) > 0 || text.starts_with("tokenizer.model") || configures_processor(text) ||
         states_terms(name);
}

Json read_config_file(const fs::path& folder) {
  require_model_folder(folder);
  return Json::read(folder / kConfigFile);
}

ModelFiles::ModelFiles(const fs::path& folder) {
  require_model_folder(folder);
  folder_ = std::make_shared<File>(File::open_folder(folder));
  set(kConfigFile, read_text(folder / kConfigFile, kMaxJsonBytes));
  for (const fs::directory_entry& entry : fs::directory_iterator(folder)) {
    const fs::path name = entry.path().filename();
    if (!is_companion(name)) continue;
    if (!entry.is_directory()) {
      set(name, read_text(entry, kMaxCompanionBytes));
      continue;
    }
    // A run's own folder may lie in the model's, and be named after what it learns.
    if (name != "additional_chat_templates" && !name.native().starts_with("LICENSE")) continue;
    for (const fs::directory_entry& inner : fs::directory_iterator(entry)) {
      if (!inner.is_directory()) set(name / inner.path().filename(), read_text(inner, kMaxCompanionBytes));
    }
  }
}

fs::path ModelFiles::location() const {
  std::error_code error;
  const fs::path now = fs::read_symlink(fmt::format("/proc/self/fd/{}", folder_->descriptor()), error);
  return error ? fs::weakly_canonical(fs::absolute(folder_->path()), error) : now;
}

Json ModelFiles::json(const std::string& name) const {
  return Json::parse(has(name) ? text(name) : "{}", (folder_->path() / name).string());
}

std::vector<std::string> ModelFiles::names() const {
  std::vector<std::string> all;
  for (const auto& file : files_) all.push_back(file.first);
  return all;
}

int64_t ModelFiles::bytes() const {
  int64_t total = 0;
  for (const auto& file : files_) total += std::ssize(*file.second);
  return total;
}

void ModelFiles::set(const std::string& name, std::string text) {
  files_[name] = std::make_shared<const std::string>(std::move(text));
}

void ModelFiles::erase(const std::string& name) {
  std::erase_if(files_, [&](const auto& file) { return file.first == name || file.first.starts_with(name + "/"); });
}

void ModelFiles::write_to(const fs::path& folder) const {
  for (const auto& [name, text] : files_) {
    fs::create_directories((folder / name).parent_path());
    // transformers cannot read JSON that starts with a byte-order mark.
    write_text(folder / name, name.ends_with(".json") ? without_byte_order_mark(*text) : *text);
  }
}

}  // namespace spillway

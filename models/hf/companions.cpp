#include "models/hf/companions.h"

#include <algorithm>
#include <string_view>

#include "runtime/io/file.h"
#include "runtime/io/json.h"

namespace spillway {
namespace {

namespace fs = std::filesystem;

constexpr int64_t kMaxCompanionBytes = kGiB;
constexpr std::string_view kTemplateFolder = "additional_chat_templates";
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
    "chat_template.jinja",
    "chat_template.json",
    kTemplateFolder,
};
constexpr std::string_view kPrefixes[] = {"tokenizer.model", "LICENSE", "NOTICE", "USE_POLICY"};

}  // namespace

bool is_companion(const fs::path& name) {
  const std::string_view text = name.native();
  return std::ranges::count(kNames, text) > 0 ||
         std::ranges::any_of(kPrefixes, [&](std::string_view prefix) { return text.starts_with(prefix); });
}

std::vector<fs::path> companions_in(const fs::path& folder) {
  std::vector<fs::path> names;
  for (const fs::directory_entry& entry : fs::directory_iterator(folder)) {
    const fs::path name = entry.path().filename();
    if (!is_companion(name)) continue;
    if (!entry.is_directory()) {
      names.push_back(name);
      continue;
    }
    for (const fs::directory_entry& inner : fs::directory_iterator(entry)) {
      if (!inner.is_directory()) names.push_back(name / inner.path().filename());
    }
  }
  for (const fs::path& name : names) File::open(folder / name);
  return names;
}

void copy_companions(const fs::path& from, const fs::path& to) {
  for (const fs::path& name : companions_in(from)) {
    const std::string content = read_text(from / name, kMaxCompanionBytes);
    fs::create_directories((to / name).parent_path());
    // transformers cannot read JSON that starts with a byte-order mark.
    write_text(to / name, name.extension() == ".json" ? without_byte_order_mark(content) : content);
  }
}

}  // namespace spillway

#include "optim/data/tokens.h"

#include <fcntl.h>
#include <sys/file.h>

#include <algorithm>
#include <cerrno>
#include <cstdlib>
#include <optional>

#include "optim/data/python.h"
#include "optim/data/source.h"
#include "runtime/base/hash.h"
#include "runtime/base/units.h"
#include "runtime/host/cache_folder.h"

namespace spillway::data {
namespace {

namespace fs = std::filesystem;

// Smaller files of token rows are read faster than anyone would notice, and would only litter the cache.
constexpr int64_t kCacheTokenRowsFrom = 8 * kMiB;

// Raise this when the C++ side comes to read the same file differently, so that old cache entries are not used.
constexpr uint64_t kReaderRevision = 1;

void tell(const Notify& notify, const std::string& line) {
  if (notify) notify(line);
}

bool add_if_present(Hash& hash, const fs::path& folder, const fs::path& name) {
  std::error_code ignored;
  if (!fs::is_regular_file(folder / name, ignored)) return false;
  hash.add(name.string()).add(File::open(folder / name).hash());
  return true;
}

// A data file, and all else that decides its tokens.
class Recipe {
 public:
  Recipe(const File& source, const fs::path& model_folder)
      : source_(source), model_folder_(model_folder), modified_(source.modified_nanoseconds()), kind_(kind_of(source)) {
    if (kind_ == SourceKind::kTokenRows) return;
    tokenizer_ = tokenizer_hash(model_folder);
    if (tokenizer_ == 0) {
      refuse(
          "{} holds text, but the model folder '{}' has no tokenizer; copy tokenizer.json and tokenizer_config.json "
          "there, or give rows of input_ids",
          source.name(), model_folder.string());
    }
  }

  bool worth_caching() const { return kind_ != SourceKind::kTokenRows || source_.size() >= kCacheTokenRowsFrom; }

  std::string cache_key() const {
    Hash recipe;
    recipe.add(kTokenFileVersion).add(kReaderRevision).add(static_cast<uint64_t>(kind_)).add(tokenizer_);
    if (kind_ != SourceKind::kTokenRows) {
      // The configs choose the tokenizer's class and name the tokens that end a turn.
      for (const char* name : {"config.json", "generation_config.json"}) add_if_present(recipe, model_folder_, name);
      for (const PythonModule& module : python_modules()) recipe.add(module.source);
    }
    return fmt::format("{:016x}-{:016x}", source_.hash(), recipe.value());
  }

  void write(const File& out, const Notify& notify) const {
    if (kind_ != SourceKind::kTokenRows) {
      tell(notify, fmt::format("tokenizing {} ({})", source_.name(), format_bytes(source_.size())));
    }
    TokenWriter writer(out);
    convert(source_, kind_, model_folder_, writer, notify);
    if (source_.modified_nanoseconds() != modified_) {
      refuse("{} changed while it was being read; start again once it is complete", source_.name());
    }
    writer.finish(tokenizer_);
  }

  TokenFile make_in(const File& out, const Notify& notify) const {
    write(out, notify);
    return TokenFile(out);
  }

 private:
  const File& source_;
  fs::path model_folder_;
  int64_t modified_;
  SourceKind kind_;
  uint64_t tokenizer_ = 0;
};

// Ranks and other runs wait here for the one that tokenizes. The kernel frees the lock when its holder dies.
std::optional<File> lock(const fs::path& path, const Notify& notify) {
  std::error_code ignored;
  fs::create_directories(path.parent_path(), ignored);
  File file(::open(path.c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0666), path.string());
  if (file.descriptor() < 0) return std::nullopt;
  if (flock(file.descriptor(), LOCK_EX | LOCK_NB) == 0) return file;
  if (errno != EWOULDBLOCK) return std::nullopt;
  tell(notify, "waiting for another process that is tokenizing the same data");
  if (flock(file.descriptor(), LOCK_EX) != 0) fail("cannot lock {}: {}", path.string(), last_error());
  return file;
}

std::optional<TokenFile> read_cached(const fs::path& path) {
  try {
    return TokenFile(File::open(path));
  } catch (const Refusal&) {
    return std::nullopt;
  }
}

TokenFile through_cache(const Recipe& recipe, const Notify& notify) {
  const fs::path folder = cache_folder().empty() ? fs::path() : cache_folder() / "tokens";
  const std::string stem = folder / recipe.cache_key();
  const fs::path entry = stem + ".tokens";
  if (auto cached = folder.empty() ? std::nullopt : read_cached(entry)) return *cached;

  const std::optional<File> held = folder.empty() ? std::nullopt : lock(stem + ".lock", notify);
  if (!held) {
    tell(notify, fmt::format("warning: the cache '{}' cannot be written, so the tokens will not be kept; set "
                             "SPILLWAY_CACHE to a writable folder",
                             folder.string()));
    return recipe.make_in(File::temporary(), notify);
  }
  if (auto cached = read_cached(entry)) return *cached;
  if (fs::exists(entry)) tell(notify, fmt::format("warning: {} is damaged, and is made again", entry.string()));
  PendingFile pending(entry, stem + ".partial");
  TokenFile tokens = recipe.make_in(pending.file(), notify);
  pending.commit();
  return tokens;
}

}  // namespace

uint64_t tokenizer_hash(const fs::path& model_folder) {
  if (model_folder.empty()) return 0;
  Hash hash;
  bool has_vocabulary = false;
  for (const char* name : {"tokenizer.json", "tokenizer.model", "spiece.model", "vocab.json", "vocab.txt"}) {
    has_vocabulary |= add_if_present(hash, model_folder, name);
  }
  if (!has_vocabulary) return 0;
  std::vector<fs::path> names = {"merges.txt", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json",
                                 "chat_template.jinja"};
  std::error_code ignored;
  for (const auto& entry : fs::directory_iterator(model_folder / "additional_chat_templates", ignored)) {
    names.push_back(entry.path().lexically_relative(model_folder));
  }
  std::ranges::sort(names);
  for (const fs::path& name : names) add_if_present(hash, model_folder, name);
  return std::max<uint64_t>(hash.value(), 1);
}

TokenFile load_tokens(const DataOptions& options, const Notify& notify) {
  const File source = File::open(options.file);
  if (!is_token_file(source)) {
    const Recipe recipe(source, options.model_folder);
    return recipe.worth_caching() ? through_cache(recipe, notify) : recipe.make_in(File::in_memory(), notify);
  }
  TokenFile tokens(source);
  const uint64_t ours = tokens.tokenizer() == 0 ? 0 : tokenizer_hash(options.model_folder);
  if (ours != 0 && ours != tokens.tokenizer()) {
    tell(notify, fmt::format("warning: {} was made with other tokenizer or template files than those in {}; unless "
                             "they mean the same, make it again with `spillway data`",
                             source.name(), options.model_folder.string()));
  }
  return tokens;
}

void write_tokens(const DataOptions& options, const File& out, const Notify& notify) {
  const File source = File::open(options.file);
  if (is_token_file(source)) refuse("{} is a token file already; copy it instead", source.name());
  Recipe(source, options.model_folder).write(out, notify);
}

}  // namespace spillway::data

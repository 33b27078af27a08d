#include "optim/data/tokens.h"

#include <algorithm>

#include "optim/data/convert.h"
#include "optim/data/python.h"
#include "optim/data/text_input.h"
#include "optim/data/token_cache.h"
#include "optim/data/tokenizer_files.h"
#include "runtime/base/hash.h"

namespace spillway::data {
namespace {

namespace fs = std::filesystem;

// Raise this when the C++ side comes to read the same file differently, so that old cache entries are not used.
constexpr uint64_t kReaderRevision = 2;

// All but the data that decides what the tokenizer makes of it.
void add_tokenizer(Hash& recipe, const DataOptions& options) {
  recipe.add(tokenizer_files_hash(options.model_folder));
  // The configs choose the tokenizer's class and name the tokens that end a turn.
  for (const char* name : {"config.json", "generation_config.json"}) {
    std::error_code ignored;
    const fs::path path = options.model_folder / name;
    recipe.add(fs::is_regular_file(path, ignored) ? File::open(path).hash() : 0);
  }
  const std::string chat_template = chat_template_text(options);
  recipe.add(chat_template);
  if (chat_template.find("strftime_now") != chat_template.npos) recipe.add(options.template_date);
}

std::string cache_key(const Source& source, const DataOptions& options, bool only_ids) {
  Hash content;
  for (const fs::path& path : source.files) {
    content.add(File::open(path).hash());
    // The name has a say in how the bytes are read, but not in that of JSON.
    if (!is_plain_json(File::open(path)))
      content.add(lower_case_extension(path)).add(lower_case_extension(path.stem()));
  }
  Hash recipe;
  recipe.add(kTokenFileVersion).add(kReaderRevision).add(options.pairs);
  if (!only_ids) {
    add_tokenizer(recipe, options);
    for (const PythonModule& module : python_modules()) recipe.add(module.source);
  }
  return fmt::format("{:016x}-{:016x}", content.value(), recipe.value());
}

std::vector<std::pair<int64_t, int64_t>> sizes_and_times(const Source& source) {
  std::vector<std::pair<int64_t, int64_t>> stamps;
  for (const fs::path& path : source.files) {
    const File file = File::open(path);
    stamps.emplace_back(file.size(), file.modified_nanoseconds());
  }
  return stamps;
}

TokenFile from_rows(const Source& source, const DataOptions& options, const Notify& notify) {
  const auto stamps = sizes_and_times(source);
  const auto write = [&](File& out) {
    TokenWriter writer(out);
    const bool tokenized = convert(source, options, writer, notify);
    if (sizes_and_times(source) != stamps) {
      refuse("{} changed while it was being read; start again once it is complete", source.name);
    }
    writer.finish({.tokenizer = tokenized});  // The entry's key says with which.
  };
  const bool only_ids = source.files.size() == 1 && starts_with_ids(source.files[0], options.pairs);
  // Small files of ids are read faster than anyone would notice, and would only litter the cache.
  if (!only_ids || stamps[0].first >= kSmallTokenFile) {
    return through_cache(cache_key(source, options, only_ids), source.name, write, notify);
  }
  File file = File::in_memory();
  write(file);
  return {file, source.name};
}

// Mapping the user's own file would let a `cp` onto it change the data, or end the run with a signal.
TokenFile copy_of(const File& original, const std::string& name, const Notify& notify) {
  const auto write = [&](File& out) { out.copy_from(original); };
  if (original.size() <= kSmallTokenFile) {
    File copy = File::in_memory();
    write(copy);
    return {copy, name};
  }
  constexpr int64_t kHeaderBytes = 64;  // It has the checksum of the rest.
  const uint64_t header = Hash().add(original.read_up_to(0, kHeaderBytes)).value();
  return through_cache(fmt::format("{:016x}-{:016x}", header, original.size()), name, write, notify);
}

void check_origin(const TokenFile& tokens, const std::string& name, const DataOptions& options) {
  const TokenOrigin& theirs = tokens.origin();
  if (theirs.tokenizer == 0 || !has_tokenizer(options.model_folder)) return;
  if (tokens.version() == 1) {
    if (theirs.tokenizer == tokenizer_files_hash(options.model_folder)) return;
    refuse("{} was made with other tokenizer or template files than the model's; make it again with `spillway data`",
           name);
  }
  const TokenOrigin ours = origin_of(options);
  if (theirs.tokenizer != ours.tokenizer) {
    refuse(
        "{} was made with another tokenizer than the model's, so its ids mean other text; make it again with "
        "`spillway data`",
        name);
  }
  if (theirs.chat_template != 0 && theirs.chat_template != ours.chat_template && !options.for_evaluation) {
    refuse(
        "the chats in {} were made with another chat template than the export would have; give that one with "
        "--chat-template, or make the file again with `spillway data`",
        name);
  }
}

}  // namespace

TokenOrigin origin_of(const DataOptions& options) {
  return {vocabulary_hash(options.model_folder),
          static_cast<uint32_t>(Hash().add(chat_template_text(options)).value()) | 1};
}

TokenFile load_tokens(const Source& source, const DataOptions& options, const Notify& notify) {
  const File first = File::open(source.files.at(0));
  if (source.files.size() > 1 || !is_token_file(first)) return from_rows(source, options, notify);
  TokenFile tokens = copy_of(first, source.name, notify);
  check_origin(tokens, source.name, options);
  return tokens;
}

}  // namespace spillway::data

#include "optim/data/convert.h"

#include <algorithm>
#include <cstring>

#include "optim/data/parsed_row.h"
#include "optim/data/progress.h"
#include "optim/data/tokenizer_files.h"
#include "optim/data/tokenizer_pool.h"

namespace spillway::data {
namespace {

// How much text a tokenizer sees on each side of a block of a plain text file.
constexpr size_t kContextBytes = 1024;

std::vector<int32_t> words_of(const std::string& answer) {
  std::vector<int32_t> words(answer.size() / sizeof(int32_t));
  if (!words.empty()) std::memcpy(words.data(), answer.data(), words.size() * sizeof(int32_t));
  return words;
}

// For each record: its line, its flags, its length, its ids and its labels.
void add_records(const std::string& answer, size_t shard, TokenWriter& writer) {
  const std::vector<int32_t> words = words_of(answer);
  for (std::span<const int32_t> rest = words; !rest.empty();) {
    if (rest.size() < 3 || static_cast<size_t>(rest[2]) > (rest.size() - 3) / 2) fail("the tokenizer's answer is cut");
    const size_t length = rest[2];
    writer.add(
        {rest.subspan(3, length), rest.subspan(3 + length, length), rest[0], static_cast<uint16_t>(rest[1]), shard});
    rest = rest.subspan(3 + 2 * length);
  }
}

size_t character_start(std::string_view text, size_t position) {
  while (position > 0 && position < text.size() && (text[position] & 0xc0) == 0x80) --position;
  return position;
}

// A place at or before `limit` that a token is unlikely to span: before a space between words, or after a line.
size_t good_cut(std::string_view text, size_t limit) {
  const auto is_word = [&](size_t i) { return static_cast<unsigned char>(text[i]) > ' '; };
  for (size_t i = limit; i > limit / 2; --i) {
    if (text[i] == ' ' ? is_word(i - 1) && is_word(i + 1) : text[i - 1] == '\n' && is_word(i)) return i;
  }
  return character_start(text, limit);
}

int64_t size_of(const Source& source) {
  int64_t bytes = 0;
  for (const auto& path : source.files) bytes += File::open(path).size();
  return bytes;
}

class Conversion {
 public:
  Conversion(const Source& source, const DataOptions& options, TokenWriter& writer, const Notify& notify)
      : source_(source),
        options_(options),
        writer_(writer),
        notify_(notify),
        bytes_(size_of(source)),
        progress_("reading", bytes_, notify),
        input_(notify) {}

  bool run() {
    bool any = false;
    for (shard_ = 0; shard_ < source_.files.size(); ++shard_) {
      input_.open(source_.files[shard_]);
      any |= input_.has_rows() ? add_rows() : add_text();
      bytes_done_ += File::open(source_.files[shard_]).size();
    }
    if (pool_) pool_->finish();
    progress_.reach(bytes_);
    if (!any) refuse("{} has no {}", source_.name, input_.has_rows() ? "rows" : "text");
    return pool_.has_value();
  }

 private:
  TokenizerPool& pool() {
    progress_.reach(bytes_done_ + input_.bytes_read());
    if (pool_) return *pool_;
    if (!has_tokenizer(options_.model_folder)) {
      refuse(
          "{} holds text, but the model has no tokenizer; copy tokenizer.json and tokenizer_config.json into its "
          "folder, or give rows of input_ids",
          input_.name());
    }
    if (notify_) notify_(fmt::format("tokenizing {} ({})", source_.name, format_bytes(bytes_)));
    return pool_.emplace(options_, bytes_, notify_);
  }

  bool add_rows() {
    JsonRows rows(input_);
    std::optional<bool> have_ids;
    std::string batch;
    const auto submit = [&] {
      pool().submit(options_.pairs ? "pairs" : "rows", {input_.name(), std::exchange(batch, {}) + "]"},
                    [this, shard = shard_ + 1](const std::string& answer) { add_records(answer, shard, writer_); });
    };
    while (const std::optional<JsonRow> row = rows.next()) {
      const std::vector<IdRow> given = parse_row(*row, input_.name(), options_.pairs);
      if (have_ids.value_or(!given.empty()) == given.empty()) {
        refuse("{}:{}: this row has {}{}, unlike the first; give them in every row or in none", input_.name(),
               row->line, given.empty() ? "no " : "", options_.pairs ? "chosen_ids" : "input_ids");
      }
      have_ids = !given.empty();
      if (!given.empty()) {
        if (pool_) pool_->finish();  // Earlier shards come first.
        for (const IdRow& side : given) writer_.add({side.ids, side.labels, row->line, side.flags, shard_ + 1});
        progress_.reach(bytes_done_ + input_.bytes_read());
        continue;
      }
      batch += fmt::format("{}[{},{}]", batch.empty() ? "[" : ",", row->line, row->text);
      if (std::ssize(batch) >= kRequestBytes) submit();
    }
    if (!batch.empty()) submit();
    return have_ids.has_value();
  }

  bool add_text() {
    std::string before;
    std::string text;
    for (bool last = false; !last;) {
      while (!last && text.size() < kRequestBytes + kContextBytes) {
        const std::string more = input_.next();
        last = more.empty();
        text += more;
      }
      const bool first = before.empty();
      if (first && last && text.find_first_not_of(" \t\n") == text.npos) return false;
      if (options_.pairs) refuse("{} is plain text, but --loss dpo needs rows with chosen and rejected", input_.name());
      const size_t cut = last ? text.size() : good_cut(text, kRequestBytes);
      const std::string block = text.substr(0, cut);
      text.erase(0, cut);
      pool().submit("block", {before, block, text.substr(0, character_start(text, kContextBytes))},
                    [this, first, shard = shard_ + 1](const std::string& ids) {
                      if (first) writer_.add({.flags = TokenRecord::kText, .shard = shard});
                      writer_.extend(words_of(ids));
                    });
      before = block.substr(character_start(block, cut - std::min(cut, kContextBytes)));
    }
    return true;
  }

  const Source& source_;
  const DataOptions& options_;
  TokenWriter& writer_;
  const Notify& notify_;
  int64_t bytes_;
  int64_t bytes_done_ = 0;  // Of the shards before this one.
  size_t shard_ = 0;
  Progress progress_;
  TextInput input_;
  std::optional<TokenizerPool> pool_;
};

}  // namespace

bool starts_with_ids(const std::filesystem::path& path, bool pairs) {
  if (!is_plain_json(File::open(path))) return false;
  TextInput input(nullptr);
  input.open(path);
  const std::optional<JsonRow> first = JsonRows(input).next();
  return first && !parse_row(*first, input.name(), pairs).empty();
}

bool convert(const Source& source, const DataOptions& options, TokenWriter& writer, const Notify& notify) {
  return Conversion(source, options, writer, notify).run();
}

}  // namespace spillway::data

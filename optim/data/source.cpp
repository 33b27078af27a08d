#include "optim/data/source.h"

#include <algorithm>
#include <cctype>
#include <cstring>

#include "optim/data/parsed_row.h"
#include "optim/data/tokenizer_pool.h"

namespace spillway::data {
namespace {

// How much text a tokenizer sees on each side of a block of a plain text file.
constexpr size_t kContextBytes = 1024;

std::string extension_of(const File& source) {
  std::string extension = std::filesystem::path(source.name()).extension();
  for (char& c : extension) c = static_cast<char>(std::tolower(static_cast<unsigned char>(c)));
  return extension;
}

bool starts_like_json(const File& source) {
  std::string start = TextInput(source).next();
  std::erase_if(start, [](char c) { return c == ' ' || c == '\t' || c == '\n'; });
  return start.starts_with("{\"") || start.starts_with("[{\"");
}

std::vector<int32_t> words_of(const std::string& answer) {
  std::vector<int32_t> words(answer.size() / sizeof(int32_t));
  if (!words.empty()) std::memcpy(words.data(), answer.data(), words.size() * sizeof(int32_t));
  return words;
}

ParsedRow parse_as(SourceKind kind, const JsonRow& row, const File& source) {
  ParsedRow parsed = parse_row(row, source.name());
  if (parsed.has_tokens != (kind == SourceKind::kTokenRows)) {
    refuse("{}:{}: this row has {}input_ids, unlike the first; give them in every row or in none", source.name(),
           row.line, parsed.has_tokens ? "" : "no ");
  }
  return parsed;
}

void convert_token_rows(const File& source, TokenWriter& writer, const Notify& notify) {
  TextInput input(source);
  JsonRows rows(input);
  Progress progress("reading", source.size(), notify);
  while (const std::optional<JsonRow> row = rows.next()) {
    const ParsedRow parsed = parse_as(SourceKind::kTokenRows, *row, source);
    writer.add({parsed.ids, parsed.labels, row->line});
    progress.reach(input.bytes_read());
  }
}

// For each row: its line, whether it is running text, its length, its ids and its labels.
void add_records(const std::string& answer, TokenWriter& writer) {
  const std::vector<int32_t> words = words_of(answer);
  for (std::span<const int32_t> rest = words; !rest.empty();) {
    if (rest.size() < 3 || static_cast<size_t>(rest[2]) > (rest.size() - 3) / 2) fail("the tokenizer's answer is cut");
    const size_t length = rest[2];
    writer.add({rest.subspan(3, length), rest.subspan(3 + length, length), rest[0], rest[1] != 0});
    rest = rest.subspan(3 + 2 * length);
  }
}

void convert_text_rows(const File& source, const std::filesystem::path& model_folder, TokenWriter& writer,
                       const Notify& notify) {
  TokenizerPool pool(
      model_folder, source, [&](const std::string& answer) { add_records(answer, writer); }, notify);
  TextInput input(source);
  JsonRows rows(input);
  std::string batch;
  const auto submit = [&] { pool.submit("rows", "[" + std::exchange(batch, {}) + "]", input.bytes_read()); };
  while (const std::optional<JsonRow> row = rows.next()) {
    parse_as(SourceKind::kTextRows, *row, source);
    batch += fmt::format("{}[{},{}]", batch.empty() ? "" : ",", row->line, row->text);
    if (std::ssize(batch) >= kRequestBytes) submit();
  }
  if (!batch.empty()) submit();
  pool.finish();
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

void convert_plain_text(const File& source, const std::filesystem::path& model_folder, TokenWriter& writer,
                        const Notify& notify) {
  TokenizerPool pool(
      model_folder, source, [&](const std::string& ids) { writer.extend(words_of(ids)); }, notify);
  writer.add({.is_text = true});
  TextInput input(source);
  std::string before;
  std::string text;
  for (bool last = false; !last;) {
    while (!last && text.size() < kRequestBytes + kContextBytes) {
      const std::string more = input.next();
      last = more.empty();
      text += more;
    }
    const size_t cut = last ? text.size() : good_cut(text, kRequestBytes);
    const std::string block = text.substr(0, cut);
    text.erase(0, cut);
    const std::string after = text.substr(0, character_start(text, kContextBytes));
    pool.submit("block", before + '\0' + block + '\0' + after, input.bytes_read());  // TextInput lets no NUL through.
    before = block.substr(character_start(block, cut - std::min(cut, kContextBytes)));
  }
  pool.finish();
}

}  // namespace

SourceKind kind_of(const File& source) {
  const std::string extension = extension_of(source);
  const bool named_json = extension == ".jsonl" || extension == ".json" || extension == ".ndjson";
  TextInput input(source);
  if (named_json || starts_like_json(source)) {
    const std::optional<JsonRow> first = JsonRows(input).next();
    if (!first) refuse("{} has no rows", source.name());
    return parse_row(*first, source.name()).has_tokens ? SourceKind::kTokenRows : SourceKind::kTextRows;
  }
  if (extension == ".csv" || extension == ".tsv") {
    refuse("{} is a table; export it as JSONL, or rename it to .txt to train on it as plain text", source.name());
  }
  for (std::string text; !(text = input.next()).empty();) {
    if (text.find_first_not_of(" \t\n") != text.npos) return SourceKind::kPlainText;
  }
  refuse("{} has no text", source.name());
}

void convert(const File& source, SourceKind kind, const std::filesystem::path& model_folder, TokenWriter& writer,
             const Notify& notify) {
  switch (kind) {
    case SourceKind::kTokenRows:
      return convert_token_rows(source, writer, notify);
    case SourceKind::kTextRows:
      return convert_text_rows(source, model_folder, writer, notify);
    case SourceKind::kPlainText:
      return convert_plain_text(source, model_folder, writer, notify);
  }
}

}  // namespace spillway::data

#include "optim/data/preview.h"

#include <fmt/format.h>

#include <algorithm>
#include <optional>

#include "optim/data/python.h"
#include "optim/data/tokenizer_files.h"
#include "optim/data/tokens.h"
#include "runtime/base/printable.h"
#include "runtime/io/replace.h"

namespace spillway {
namespace {

// Neighbouring tokens that are all targets, or none.
struct Stretch {
  size_t begin;
  size_t end;
  bool is_target;
};

std::vector<Stretch> stretches(const Row& row, bool causal) {
  std::vector<Stretch> result;
  for (size_t i = 0; i < row.ids.size(); ++i) {
    const bool is_target = row.labels[i] != kIgnoredLabel && (i > 0 || !causal);
    if (result.empty() || result.back().is_target != is_target) result.push_back({i, i, is_target});
    ++result.back().end;
  }
  return result;
}

// The answer is each stretch's text, ended by the byte 0xff, which UTF-8 never uses.
std::vector<std::string> decode(data::Python& python, const Row& row, const std::vector<Stretch>& parts) {
  std::vector<size_t> ends;
  for (const Stretch& part : parts) ends.push_back(part.end);
  python.send("decode", {fmt::format("[[{}],[{}]]", fmt::join(row.ids, ","), fmt::join(ends, ","))});
  std::vector<std::string> texts(1);
  for (const char byte : python.receive()) {
    if (byte == '\xff') {
      texts.emplace_back();
    } else {
      texts.back() += byte;
    }
  }
  return texts;
}

std::string show_row(const Row& row, const std::string& title, bool causal, std::optional<data::Python>& python) {
  const std::vector<Stretch> parts = stretches(row, causal);
  const std::vector<std::string> texts = python ? decode(*python, row, parts) : std::vector<std::string>();
  std::string shown;
  size_t targets = 0;
  for (size_t i = 0; i < parts.size(); ++i) {
    const auto ids = row.ids.subspan(parts[i].begin, parts[i].end - parts[i].begin);
    const std::string text = python ? printable(texts.at(i)) : fmt::format("{}", fmt::join(ids, " "));
    if (!python && i > 0) shown += ' ';
    shown += parts[i].is_target ? "⟦" + text + "⟧" : text;
    if (parts[i].is_target) targets += ids.size();
  }
  return fmt::format("{}: {} tokens, {} of them targets\n  {}\n\n", title, row.ids.size(), targets, shown);
}

}  // namespace

std::string preview_data(const Dataset& dataset, const DataOptions& options, int64_t rows, const Notify& notify) {
  rows = std::min(rows, dataset.stats().rows);
  std::optional<data::Python> python;
  if (rows > 0 && data::has_tokenizer(options.model_folder)) python.emplace(options, notify);
  std::string page = rows > 0 ? "Targets are marked ⟦like this⟧.\n\n" : "";
  for (int64_t i = 0; i < rows; ++i) {
    if (dataset.has_pairs()) {
      page += show_row(dataset.pair(i)[0], fmt::format("pair {}, chosen", i + 1), options.causal, python);
      page += show_row(dataset.pair(i)[1], fmt::format("pair {}, rejected", i + 1), options.causal, python);
    } else {
      page += show_row(dataset.row(i), fmt::format("row {}", i + 1), options.causal, python);
    }
  }
  return page + dataset.describe() + "\n";
}

void check_token_file_name(const std::filesystem::path& out) {
  std::error_code ignored;
  if (std::filesystem::exists(out, ignored) && !data::is_token_file(File::open(out))) {
    refuse("{} exists and is not a token file; choose another name, or remove it", printable(out.string()));
  }
}

void write_token_file(const data::Corpus& corpus, const DataOptions& options, const std::filesystem::path& out) {
  check_token_file_name(out);
  StagedFile staged(out);
  data::TokenWriter writer(staged.file());
  bool tokenized = false;
  bool has_chats = false;
  for (const data::CorpusPart& part : corpus.parts()) {
    tokenized |= part.tokens.origin().tokenizer != 0;
    part.for_each_row([&](std::span<const data::TokenRecord> row) {
      for (data::TokenRecord record : row) {
        has_chats |= record.is(data::TokenRecord::kChat);
        record.shard = 0;
        writer.add(record);
      }
    });
  }
  const data::TokenOrigin origin = tokenized ? data::origin_of(options) : data::TokenOrigin();
  writer.finish({origin.tokenizer, has_chats ? origin.chat_template : 0});
  staged.commit();
}

}  // namespace spillway

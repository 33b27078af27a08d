#include "optim/data/corpus.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <optional>
#include <set>

#include "optim/data/shuffle.h"
#include "optim/data/tokenizer_files.h"
#include "optim/data/tokens.h"
#include "runtime/base/printable.h"
#include "runtime/base/row.h"

namespace spillway::data {
namespace {

using Visit = std::function<void(std::span<const TokenRecord>)>;

// Lets go of the file's pages as it goes, so that a pass does not show as memory in use.
void visit_rows(const TokenFile& tokens, const Visit& visit) {
  constexpr size_t kTokensBetweenReleases = 1 << 20;
  size_t unreleased = 0;
  std::array<TokenRecord, 2> sides;
  tokens.for_each([&](const TokenRecord& record) {
    const bool is_second = record.is(TokenRecord::kRejected);
    sides[is_second] = record;
    if (!record.is(TokenRecord::kChosen)) visit(std::span(sides).first(1 + is_second));
    unreleased += record.ids.size();
    if (unreleased < kTokensBetweenReleases) return;
    tokens.release_pages();
    unreleased = 0;
  });
  tokens.release_pages();
}

void visit_share(const TokenFile& tokens, double share, const Visit& visit) {
  const auto part_of = [&](size_t all) { return std::max<size_t>(1, std::llround(share * static_cast<double>(all))); };
  size_t rows = 0;
  visit_rows(tokens, [&](std::span<const TokenRecord>) { ++rows; });
  const Permutation order(rows, key_for(Draw::kShare, 0));
  size_t index = 0;
  visit_rows(tokens, [&](std::span<const TokenRecord> row) {
    if (rows == 1 && row[0].is(TokenRecord::kText)) {  // A file of plain text gives its start.
      TokenRecord start = row[0];
      start.ids = start.ids.first(std::min(start.ids.size(), part_of(start.ids.size())));
      start.labels = start.labels.first(start.ids.size());
      visit({&start, 1});
    } else if (order(index++) < part_of(rows)) {
      visit(row);
    }
  });
}

// How many tokens follow the last target. All of them, if there is none.
size_t after_last_target(const TokenRecord& record) {
  const auto is_target = [](int32_t label) { return label != kIgnoredLabel; };
  return std::find_if(record.labels.rbegin(), record.labels.rend(), is_target) - record.labels.rbegin();
}

}  // namespace

void CorpusPart::for_each_row(const Visit& visit) const {
  double wholes = 0;
  const double fraction = std::modf(source.weight, &wholes);
  for (auto left = static_cast<int64_t>(wholes); left > 0; --left) visit_rows(tokens, visit);
  if (fraction > 0) visit_share(tokens, fraction, visit);
}

std::string CorpusPart::place_of(const TokenRecord& record) const {
  const bool is_known = record.shard >= 1 && record.shard <= source.files.size();
  const std::string file = is_known ? printable(source.files[record.shard - 1].string()) : source.name;
  return record.line == 0 ? file : fmt::format("{}:{}", file, record.line);
}

Corpus::Corpus(const DataOptions& options, const Notify& notify) {
  // All are found first, so that a mistyped one does not wait for the others' tokens.
  std::vector<Source> sources;
  sources.reserve(options.sources.size());
  for (const std::string& given : options.sources)
    sources.push_back(find_source(given, options.for_evaluation, notify));
  for (const Source& source : sources) {
    parts_.push_back({source, load_tokens(source, options, notify)});
    visit_rows(parts_.back().tokens, [&](std::span<const TokenRecord> row) {
      if ((row.size() == 2) == options.pairs) return;
      if (options.pairs) refuse("{} holds single answers, but --loss dpo needs chosen and rejected ones", source.name);
      refuse("{} holds chosen and rejected answers; train on such pairs with --loss dpo", source.name);
    });
  }
}

int64_t Corpus::longest_row_within(int64_t limit) const {
  int64_t longest = 0;
  for (const CorpusPart& part : parts_) {
    part.for_each_row([&](std::span<const TokenRecord> row) {
      for (const TokenRecord& record : row) {
        const int64_t length = std::ssize(record.ids);
        if (length <= longest || length > limit || record.is(TokenRecord::kText)) continue;
        if (after_last_target(record) < record.ids.size()) longest = length;
      }
    });
  }
  return longest;
}

ChatTokens Corpus::chat_tokens(const std::filesystem::path& model_folder) const {
  constexpr size_t kMostAfterAnswer = 3;  // A line break, an end of text. Another turn would be longer.
  std::optional<std::vector<int32_t>> added;
  std::set<int32_t> ends;
  std::set<int32_t> markup;
  for (const CorpusPart& part : parts_) {
    // Version 1 does not say which rows are chats. There, all that were tokenized and have a prompt count.
    const bool guess = part.tokens.version() == 1 && part.tokens.origin().tokenizer != 0;
    part.for_each_row([&](std::span<const TokenRecord> row) {
      for (const TokenRecord& record : row) {
        if (guess ? record.ids.data() == record.labels.data() : !record.is(TokenRecord::kChat)) continue;
        const size_t after = after_last_target(record);
        if (after == record.ids.size()) continue;
        if (!added) added = added_token_ids(model_folder);
        for (const int32_t id : record.ids) {
          if (std::ranges::binary_search(*added, id)) markup.insert(id);
        }
        const int32_t last = record.labels.rbegin()[static_cast<ptrdiff_t>(after)];
        if (guess ? after <= kMostAfterAnswer && markup.contains(last) : record.is(TokenRecord::kEndsTurn)) {
          ends.insert(last);
          markup.insert(last);
        }
        for (size_t i = 0; record.is(TokenRecord::kOtherStops) && i + 1 < record.labels.size(); ++i) {
          if (record.labels[i] == kIgnoredLabel || record.labels[i + 1] != kIgnoredLabel) continue;
          ends.insert(record.labels[i]);
          markup.insert(record.labels[i]);
        }
      }
    });
  }
  return {{ends.begin(), ends.end()}, {markup.begin(), markup.end()}};
}

}  // namespace spillway::data

#include "optim/data/cutting.h"

#include <algorithm>

namespace spillway::data {
namespace {

constexpr size_t kTokensBetweenReleases = 1 << 20;

void check_ids(const TokenRecord& record, const DataOptions& options) {
  const auto outside = [&](int32_t id) { return id < 0 || id >= options.vocabulary; };
  const auto report = [&](const char* what, int32_t value) {
    refuse("{}{}: the {} {} is outside the model's vocabulary of {}; the data must be tokenized for this model",
           options.file.string(), record.line == 0 ? "" : fmt::format(":{}", record.line), what, value,
           options.vocabulary);
  };
  for (const int32_t id : record.ids) {
    if (outside(id)) report("token id", id);
  }
  for (const int32_t label : record.labels) {
    if (label != kIgnoredLabel && outside(label)) report("label", label);
  }
}

TokenRecord part(TokenRecord record, size_t first, size_t most) {
  const size_t count = std::min(most, record.ids.size() - first);
  record.ids = record.ids.subspan(first, count);
  record.labels = record.labels.subspan(first, count);
  return record;
}

int64_t count_targets(const TokenRecord& record, const DataOptions& options, const Masking* masking) {
  if (masking != nullptr) return masking->targets({record.ids, record.labels});
  const auto labels = record.labels.subspan(options.causal && !record.labels.empty() ? 1 : 0);
  return std::ssize(labels) - std::ranges::count(labels, kIgnoredLabel);
}

// Checks tokens, and keeps the resident part of the file small while a pass goes over it.
class Pass {
 public:
  Pass(const TokenFile& tokens, const DataOptions& options) : tokens_(tokens), options_(options) {}
  ~Pass() { tokens_.release_pages(); }

  void check(const TokenRecord& record) {
    for (size_t first = 0; first < record.ids.size(); first += kTokensBetweenReleases) {
      const TokenRecord slice = part(record, first, kTokensBetweenReleases);
      check_ids(slice, options_);
      unreleased_ += slice.ids.size();
      if (unreleased_ < kTokensBetweenReleases) continue;
      tokens_.release_pages();
      unreleased_ = 0;
    }
  }

 private:
  const TokenFile& tokens_;
  const DataOptions& options_;
  size_t unreleased_ = 0;
};

}  // namespace

DataStats cut_rows(const TokenFile& tokens, const DataOptions& options, const Masking* masking,
                   const std::function<void(const Row&, int64_t targets, bool is_piece)>& keep) {
  DataStats stats;
  Pass pass(tokens, options);
  const auto offer = [&](const TokenRecord& row, bool is_piece) {
    const int64_t targets = count_targets(row, options, masking);
    if (targets > 0) {
      keep({row.ids, row.labels}, targets, is_piece);
    } else if (stats.dropped_rows++ == 0) {
      stats.first_dropped_line = row.line;
    }
    return targets > 0;
  };

  const size_t seq_len = options.seq_len;
  tokens.for_each([&](const TokenRecord& record) {
    ++stats.rows_read;
    const size_t length = record.ids.size();
    if (record.is_text && length > seq_len) {
      ++stats.split_rows;
      // A row's first token is not a target, so it is also the last of the row before, where it is one.
      const size_t overlap = options.causal ? 1 : 0;
      const size_t room = seq_len - (masking != nullptr ? masking->frame_size() : 0);
      for (size_t first = 0; first + overlap < length; first += room - overlap) {
        const TokenRecord row = part(record, first, room);
        pass.check(row);
        offer(row, true);
      }
      return;
    }
    pass.check(record);
    const bool kept = offer(part(record, 0, seq_len), false);
    if (length <= seq_len) return;
    if (stats.truncated_rows++ == 0) stats.first_truncated_line = record.line;
    stats.truncated_tokens += static_cast<int64_t>(length - seq_len);
    stats.dropped_by_truncation += !kept && count_targets(record, options, masking) > 0;
  });
  return stats;
}

void check_vocabulary(const TokenFile& tokens, const DataOptions& options) {
  Pass pass(tokens, options);
  tokens.for_each([&](const TokenRecord& record) { pass.check(record); });
}

}  // namespace spillway::data

#include "optim/data/cutting.h"

#include <algorithm>

namespace spillway::data {
namespace {

constexpr size_t kTokensBetweenReleases = 1 << 20;

TokenRecord slice(TokenRecord record, size_t first, size_t most) {
  const size_t count = std::min(most, record.ids.size() - first);
  record.ids = record.ids.subspan(first, count);
  record.labels = record.labels.subspan(first, count);
  return record;
}

class Cutter {
 public:
  using Keep = std::function<void(const Row&, int64_t targets, bool is_piece)>;

  Cutter(const CorpusPart& part, const DataOptions& options, const Masking* masking, const Keep& keep)
      : part_(part), options_(options), masking_(masking), keep_(keep), seq_len_(options.seq_len) {}

  void cut(std::span<const TokenRecord> row) {
    ++stats_.rows_read;
    if (row.size() == 1 && row[0].is(TokenRecord::kText) && row[0].ids.size() > seq_len_) return split(row[0]);
    int64_t lost = 0;
    for (const TokenRecord& side : row) {
      check(side);
      lost += std::max<int64_t>(0, std::ssize(side.ids) - options_.seq_len);
    }
    const bool kept = offer(row, false);
    if (lost == 0) return;
    if (stats_.truncated_rows++ == 0) first_truncated_ = part_.place_of(row[0]);
    stats_.truncated_tokens += lost;
    stats_.dropped_by_truncation +=
        !kept && std::ranges::all_of(row, [&](const auto& side) { return targets(side) > 0; });
  }

  void report(const Notify& notify) const {
    const std::string& name = part_.source.name;
    const std::string all = counted(stats_.rows_read, options_.pairs ? "pair" : "row");
    if (!any_kept_ && stats_.dropped_by_truncation > 0) {
      refuse("{}: no row has a target within its first {} tokens; raise --seq-len", name, seq_len_);
    }
    if (!any_kept_) {
      refuse(
          "{}: none of its {} has a target; a row needs an assistant turn that is not marked as bad or as context, a "
          "completion, some text, or a label other than -100 after the first",
          name, all);
    }
    if (!notify) return;
    if (stats_.truncated_rows > 0) {
      notify(fmt::format(
          "warning: {} of {} truncated to {} tokens, losing {} (the first at {}); to keep them whole, "
          "raise --seq-len if the model's limit allows",
          stats_.truncated_rows, all, seq_len_, counted(stats_.truncated_tokens, "token"), first_truncated_));
    }
    if (stats_.dropped_rows > 0) {
      const int64_t cut = stats_.dropped_by_truncation;
      notify(fmt::format("warning: {} of {} dropped for having no target{} (the first at {})", stats_.dropped_rows, all,
                         cut == 0 ? "" : fmt::format(", {} of them by truncation", cut), first_dropped_));
    }
  }

  const DataStats& stats() const { return stats_; }

 private:
  void split(const TokenRecord& text) {
    ++stats_.split_rows;
    // A row's first token is not a target, so it is also the last of the row before, where it is one.
    const size_t overlap = options_.causal ? 1 : 0;
    const size_t room = seq_len_ - (masking_ != nullptr ? masking_->frame_size() : 0);
    for (size_t first = 0; first + overlap < text.ids.size(); first += room - overlap) {
      const TokenRecord piece = slice(text, first, room);
      check(piece);
      offer({&piece, 1}, true);
    }
  }

  // Keeps what fits of the row, if each side of that has a target.
  bool offer(std::span<const TokenRecord> row, bool is_piece) {
    int64_t counts[2] = {};
    for (size_t side = 0; side < row.size(); ++side) {
      counts[side] = targets(slice(row[side], 0, seq_len_));
      if (counts[side] > 0) continue;
      if (stats_.dropped_rows++ == 0) first_dropped_ = part_.place_of(row[side]);
      return false;
    }
    for (size_t side = 0; side < row.size(); ++side) {
      const TokenRecord fitting = slice(row[side], 0, seq_len_);
      keep_({fitting.ids, fitting.labels}, counts[side], is_piece);
    }
    any_kept_ = true;
    return true;
  }

  int64_t targets(const TokenRecord& record) const {
    if (masking_ != nullptr) return masking_->targets({record.ids, record.labels});
    const auto labels = record.labels.subspan(options_.causal && !record.labels.empty() ? 1 : 0);
    return std::ssize(labels) - std::ranges::count(labels, kIgnoredLabel);
  }

  // Also keeps the resident part of the file small while a pass goes over one huge text.
  void check(const TokenRecord& record) {
    const auto require_known = [&](const char* what, int32_t id) {
      if (id >= 0 && id < options_.vocabulary) return;
      refuse("{}: the {} {} is outside the model's vocabulary of {}; the data must be tokenized for this model",
             part_.place_of(record), what, id, options_.vocabulary);
    };
    for (const int32_t id : record.ids) require_known("token id", id);
    for (const int32_t label : record.labels) {
      if (label != kIgnoredLabel) require_known("label", label);
    }
    unreleased_ += record.ids.size();
    if (unreleased_ < kTokensBetweenReleases) return;
    part_.tokens.release_pages();
    unreleased_ = 0;
  }

  const CorpusPart& part_;
  const DataOptions& options_;
  const Masking* masking_;
  const Keep& keep_;
  size_t seq_len_;
  size_t unreleased_ = 0;
  bool any_kept_ = false;
  DataStats stats_;
  std::string first_truncated_;
  std::string first_dropped_;
};

}  // namespace

std::string counted(int64_t count, std::string_view noun) {
  return fmt::format("{} {}{}", count, noun, count == 1 ? "" : "s");
}

void cut_rows(const CorpusPart& part, const DataOptions& options, const Masking* masking, const Cutter::Keep& keep,
              DataStats& stats, const Notify& notify) {
  Cutter cutter(part, options, masking, keep);
  part.for_each_row([&](std::span<const TokenRecord> row) { cutter.cut(row); });
  cutter.report(notify);
  for (const auto count : {&DataStats::rows_read, &DataStats::split_rows, &DataStats::truncated_rows,
                           &DataStats::truncated_tokens, &DataStats::dropped_rows, &DataStats::dropped_by_truncation}) {
    stats.*count += cutter.stats().*count;
  }
}

}  // namespace spillway::data

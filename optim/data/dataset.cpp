#include "optim/data/dataset.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "optim/data/cutting.h"
#include "optim/data/shuffle.h"
#include "optim/data/tokens.h"
#include "runtime/base/hash.h"

namespace spillway {
namespace {

using data::Draw;

constexpr int64_t kMostRows = std::numeric_limits<uint32_t>::max();

void check_sizes(const DataOptions& options) {
  if (options.seq_len < 2 || options.seq_len > std::numeric_limits<int32_t>::max()) {
    refuse("--seq-len is {}, but must be at least 2 and below 2^31", options.seq_len);
  }
  if (options.vocabulary < 1)
    refuse("the vocabulary has {} tokens; check vocab_size in config.json", options.vocabulary);
}

std::string counted(int64_t count, std::string_view noun) {
  return fmt::format("{} {}{}", count, noun, count == 1 ? "" : "s");
}

void report_losses(const DataStats& stats, const DataOptions& options, const Notify& notify) {
  const std::string file = options.file.string();
  if (stats.rows == 0 && stats.dropped_by_truncation > 0) {
    refuse("{}: no row has a target within its first {} tokens; raise --seq-len", file, options.seq_len);
  }
  if (stats.rows == 0) {
    refuse(
        "{}: none of its {} has a target; a row needs an assistant turn, a completion, some text, or a label other "
        "than -100 after the first",
        file, counted(stats.rows_read, "row"));
  }
  if (!notify) return;
  if (stats.truncated_rows > 0) {
    notify(
        fmt::format("warning: {}: {} of {} truncated to {} tokens, losing {} (the first on line {}); raise --seq-len "
                    "to keep them whole",
                    file, stats.truncated_rows, counted(stats.rows_read, "row"), options.seq_len,
                    counted(stats.truncated_tokens, "token"), stats.first_truncated_line));
  }
  if (stats.dropped_rows > 0) {
    const std::string cause =
        stats.dropped_by_truncation == 0 ? "" : fmt::format(", {} of them by truncation", stats.dropped_by_truncation);
    notify(fmt::format("warning: {}: {} of {} dropped for having no target{} (the first on line {})", file,
                       stats.dropped_rows, counted(stats.rows_read, "row"), cause, stats.first_dropped_line));
  }
}

}  // namespace

Dataset Dataset::open(const DataOptions& options, const Notify& notify) {
  check_sizes(options);
  const data::TokenFile tokens = data::load_tokens(options, notify);
  Dataset dataset;
  dataset.options_ = options;
  dataset.storage_ = tokens.storage();
  Hash hash;
  if (!options.causal && data::shows_its_targets(tokens)) {
    dataset.masking_ = std::make_shared<data::Masking>(data::Masking::of_tokenizer(options, notify));
    hash.add(dataset.masking_->mask_id());
  }
  dataset.stats_ =
      data::cut_rows(tokens, options, dataset.masking_.get(), [&](const Row& row, int64_t targets, bool is_piece) {
        if (std::ssize(dataset.entries_) == kMostRows) {
          refuse("{} has more than {} rows; split it", options.file.string(), kMostRows);
        }
        dataset.entries_.push_back({row.ids.data(), row.labels.data(), static_cast<int32_t>(row.ids.size()),
                                    static_cast<int32_t>(targets), is_piece});
        hash.add(row.ids.size()).add(data::bytes_of(row.ids)).add(data::bytes_of(row.labels));
      });
  dataset.fingerprint_ = hash.value();
  dataset.arrange();
  report_losses(dataset.stats_, options, notify);
  return dataset;
}

Dataset Dataset::random(int64_t sequences, int64_t seq_len, int64_t vocabulary, uint64_t seed) {
  Dataset dataset;
  dataset.options_ = {.vocabulary = vocabulary, .seq_len = seq_len, .pack = false, .shuffle = false, .seed = seed};
  check_sizes(dataset.options_);
  if (sequences < 1 || sequences > kMostRows) refuse("cannot make {} random sequences", sequences);
  const auto ids = std::make_shared<std::vector<int32_t>>(sequences * seq_len);
  const uint64_t key = data::key_for(Draw::kTokens, seed);
  for (size_t i = 0; i < ids->size(); ++i) (*ids)[i] = static_cast<int32_t>(data::random_bits(key, i) % vocabulary);
  for (int64_t i = 0; i < sequences; ++i) {
    const int32_t* row = ids->data() + i * seq_len;
    dataset.entries_.push_back({row, row, static_cast<int32_t>(seq_len), static_cast<int32_t>(seq_len - 1)});
  }
  dataset.storage_ = ids;
  dataset.stats_.rows_read = sequences;
  dataset.fingerprint_ = Hash().add(seq_len).add(data::bytes_of(std::span<const int32_t>(*ids))).value();
  dataset.arrange();
  return dataset;
}

Dataset Dataset::hold_out(double share, uint64_t seed) {
  const int64_t rows = stats_.rows;
  if (!(share > 0 && share < 1)) refuse("the share held out for evaluation is {}, but must lie between 0 and 1", share);
  if (rows < 2)
    refuse("{} has only one row, so none can be held out; evaluate on a second file", options_.file.string());
  const int64_t count = std::clamp<int64_t>(std::llround(share * static_cast<double>(rows)), 1, rows - 1);

  Dataset held;
  held.options_ = options_;
  held.options_.shuffle = false;
  held.storage_ = storage_;
  held.masking_ = masking_;
  const uint64_t key = data::key_for(Draw::kHoldOut, seed);
  const data::Permutation order(rows, key);
  size_t kept = 0;
  for (int64_t i = 0; i < rows; ++i) {
    if (order(i) < static_cast<uint64_t>(count)) {
      held.entries_.push_back(entries_[i]);
    } else {
      entries_[kept++] = entries_[i];
    }
  }
  entries_.resize(kept);

  Hash hash;
  fingerprint_ = hash.add(fingerprint_).add(count).add(key).value();
  held.fingerprint_ = hash.add("held out").value();
  stats_.held_out_rows += count;
  arrange();
  held.arrange();
  return held;
}

// Rows are packed once, so that every epoch has the same number of sequences. Epochs differ in the order of those.
void Dataset::arrange() {
  std::vector<int32_t> lengths;
  lengths.reserve(entries_.size());
  stats_.tokens = stats_.targets = 0;
  for (const Entry& entry : entries_) {
    lengths.push_back(masking_ && entry.is_piece ? masking_->framed_length(stored_row(entry)) : entry.length);
    stats_.tokens += lengths.back();
    stats_.targets += entry.targets;
  }
  stats_.rows = std::ssize(entries_);
  if (!options_.pack) {
    packing_ = one_row_each(stats_.rows);
  } else if (options_.shuffle) {
    packing_ = pack_shuffled(lengths, options_.seq_len, options_.seed);
  } else {
    packing_ = pack_in_order(lengths, options_.seq_len);
  }
  stats_.sequences = packing_.sequences();
}

std::vector<Sequence> Dataset::batch(int64_t epoch, int64_t first, int64_t count) const {
  if (epoch < 0 || first < 0 || count < 0) fail("no batch of {} from sequence {} of epoch {}", count, first, epoch);
  const data::Permutation order(sequences(), data::random_bits(data::key_for(Draw::kEpoch, options_.seed), epoch));
  std::vector<Sequence> result;
  for (int64_t i = first; i < sequences() && i - first < count; ++i) {
    const uint64_t index = options_.shuffle ? order(i) : i;
    Sequence& sequence = result.emplace_back();
    for (uint32_t j = packing_.starts[index]; j < packing_.starts[index + 1]; ++j) {
      sequence.push_back(row(packing_.rows[j], epoch));
    }
  }
  return result;
}

Row Dataset::row(int64_t index, int64_t epoch) const {
  const Entry& entry = entries_.at(index);
  if (!masking_) return stored_row(entry);
  const uint64_t key = data::random_bits(data::key_for(Draw::kMasks, options_.seed), epoch);
  return masking_->apply(stored_row(entry), entry.is_piece, data::random_bits(key, index));
}

Row Dataset::stored_row(const Entry& entry) {
  const size_t length = entry.length;
  return {{entry.ids, length}, {entry.labels, length}};
}

std::string Dataset::fingerprint() const { return fmt::format("{:016x}", fingerprint_); }

std::string Dataset::describe() const {
  std::string line =
      fmt::format("{}, {}, {}, in {} of {} ({}% full)", counted(stats_.rows, "row"), counted(stats_.tokens, "token"),
                  counted(stats_.targets, "target"), counted(sequences(), "sequence"), options_.seq_len,
                  100 * stats_.tokens / (sequences() * options_.seq_len));
  if (stats_.split_rows > 0) line += fmt::format("; {} split", counted(stats_.split_rows, "long text"));
  if (stats_.truncated_rows > 0) line += fmt::format("; {} truncated", counted(stats_.truncated_rows, "row"));
  if (stats_.dropped_rows > 0) line += fmt::format("; {} dropped", counted(stats_.dropped_rows, "row"));
  if (stats_.held_out_rows > 0) line += fmt::format("; {} held out", counted(stats_.held_out_rows, "row"));
  return line;
}

}  // namespace spillway

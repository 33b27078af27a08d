#include "optim/data/dataset.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "optim/data/bytes.h"
#include "optim/data/cutting.h"
#include "optim/data/shuffle.h"
#include "runtime/base/hash.h"

namespace spillway {
namespace {

using data::counted;
using data::Draw;

constexpr int64_t kMostRows = std::numeric_limits<uint32_t>::max();

void check_sizes(const DataOptions& options) {
  if (options.seq_len < 2 || options.seq_len > std::numeric_limits<int32_t>::max()) {
    refuse("--seq-len is {}, but must be at least 2 and below 2^31", options.seq_len);
  }
  if (options.vocabulary < 1)
    refuse("the vocabulary has {} tokens; check vocab_size in config.json", options.vocabulary);
}

}  // namespace

Dataset Dataset::open(const DataOptions& options, const Notify& notify) {
  return open(data::Corpus(options, notify), options, notify);
}

Dataset Dataset::open(const data::Corpus& corpus, const DataOptions& options, const Notify& notify) {
  check_sizes(options);
  Dataset dataset;
  dataset.options_ = options;
  Hash hash;
  const auto is_unmasked = [](const data::CorpusPart& part) { return data::shows_its_targets(part.tokens); };
  if (!options.causal && std::ranges::any_of(corpus.parts(), is_unmasked)) {
    if (const auto other = std::ranges::find_if_not(corpus.parts(), is_unmasked); other != corpus.parts().end()) {
      refuse("the rows of {} are masked already, and other rows are not; mask all of them or none", other->source.name);
    }
    dataset.masking_ = std::make_shared<data::Masking>(data::Masking::of_tokenizer(options, notify));
    hash.add(dataset.masking_->mask_id());
  }
  if (options.pairs) hash.add("pairs");
  const auto keep = [&](const Row& row, int64_t targets, bool is_piece) {
    if (std::ssize(dataset.entries_) == kMostRows) refuse("the data has more than {} rows; split it", kMostRows);
    dataset.entries_.push_back({row.ids.data(), row.labels.data(), static_cast<int32_t>(row.ids.size()),
                                static_cast<int32_t>(targets), is_piece});
    hash.add(row.ids.size()).add(data::bytes_of(row.ids)).add(data::bytes_of(row.labels));
  };
  for (const data::CorpusPart& part : corpus.parts()) {
    dataset.storage_.push_back(part.tokens.storage());
    data::cut_rows(part, options, dataset.masking_.get(), keep, dataset.stats_, notify);
  }
  dataset.fingerprint_ = hash.value();
  dataset.arrange();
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
  dataset.storage_ = {ids};
  dataset.stats_.rows_read = sequences;
  dataset.fingerprint_ = Hash().add(seq_len).add(data::bytes_of(std::span<const int32_t>(*ids))).value();
  dataset.arrange();
  return dataset;
}

// For each row, which of the different rows it is. They are numbered in the order in which they first come.
std::vector<uint32_t> Dataset::distinct_numbers() const {
  std::vector<std::pair<uint64_t, uint32_t>> hashes;
  hashes.reserve(stats_.rows);
  for (uint32_t row = 0; row < stats_.rows; ++row) {
    Hash hash;
    for (const Entry& side : std::span(entries_).subspan(row * sides(), sides())) {
      hash.add(side.length).add(data::bytes_of(stored_row(side).ids));
    }
    hashes.emplace_back(hash.value(), row);
  }
  std::ranges::sort(hashes);
  std::vector<uint32_t> numbers(hashes.size());  // At first, where each row's first copy is.
  for (size_t i = 0; i < hashes.size(); ++i) {
    const bool is_copy = i > 0 && hashes[i].first == hashes[i - 1].first;
    numbers[hashes[i].second] = is_copy ? numbers[hashes[i - 1].second] : hashes[i].second;
  }
  uint32_t next = 0;
  for (size_t row = 0; row < numbers.size(); ++row) numbers[row] = numbers[row] == row ? next++ : numbers[numbers[row]];
  return numbers;
}

Dataset Dataset::hold_out(double share, uint64_t seed) {
  if (!(share > 0 && share < 1)) refuse("the share held out for evaluation is {}, but must lie between 0 and 1", share);
  const std::vector<uint32_t> numbers = distinct_numbers();
  const int64_t distinct = int64_t{std::ranges::max(numbers)} + 1;
  if (distinct < 2) {
    refuse("the data has only one row{}, so none can be held out; evaluate on a second file",
           stats_.rows > 1 ? " and copies of it" : "");
  }
  const int64_t count = std::clamp<int64_t>(std::llround(share * static_cast<double>(distinct)), 1, distinct - 1);

  Dataset held;
  held.options_ = options_;
  held.options_.shuffle = false;
  held.storage_ = storage_;
  held.masking_ = masking_;
  const uint64_t key = data::key_for(Draw::kHoldOut, seed);
  const data::Permutation order(distinct, key);
  size_t kept = 0;
  for (size_t i = 0; i < entries_.size(); ++i) {
    if (order(numbers[i / sides()]) < static_cast<uint64_t>(count)) {
      held.entries_.push_back(entries_[i]);
    } else {
      entries_[kept++] = entries_[i];
    }
  }
  entries_.resize(kept);

  Hash hash;
  if (distinct < stats_.rows) hash.add(distinct);
  fingerprint_ = hash.add(fingerprint_).add(count).add(key).value();
  held.fingerprint_ = hash.add("held out").value();
  arrange();
  held.arrange();
  stats_.held_out_rows += held.stats_.rows;
  return held;
}

// Rows are packed once, so that every epoch has the same number of sequences. Epochs differ in the order of those.
void Dataset::arrange() {
  std::vector<int32_t> lengths(entries_.size() / sides());
  stats_.tokens = stats_.targets = longest_row_ = longest_sequence_ = 0;
  double squares = 0;
  for (size_t i = 0; i < entries_.size(); ++i) {
    const Entry& entry = entries_[i];
    const int32_t length = masking_ && entry.is_piece ? masking_->framed_length(stored_row(entry)) : entry.length;
    lengths[i / sides()] += length;
    longest_row_ = std::max<int64_t>(longest_row_, length);
    squares += static_cast<double>(length) * length;
    stats_.tokens += length;
    stats_.targets += entry.targets;
  }
  typical_row_ = static_cast<int64_t>(squares / static_cast<double>(std::max<int64_t>(stats_.tokens, 1)));
  stats_.rows = std::ssize(lengths);
  if (!options_.pack || options_.pairs) {
    packing_ = one_row_each(stats_.rows);
  } else if (options_.shuffle) {
    packing_ = pack_shuffled(lengths, options_.seq_len, options_.seed);
  } else {
    packing_ = pack_in_order(lengths, options_.seq_len);
  }
  stats_.sequences = packing_.sequences();
  for (int64_t place = 0; place < stats_.sequences; ++place) {
    int64_t tokens = 0;
    for (uint32_t j = packing_.starts[place]; j < packing_.starts[place + 1]; ++j) tokens += lengths[packing_.rows[j]];
    longest_sequence_ = std::max(longest_sequence_, tokens);
  }
}

std::vector<Sequence> Dataset::batch(int64_t epoch, int64_t first, int64_t count) const {
  if (epoch < 0 || first < 0 || count < 0) fail("no batch of {} from sequence {} of epoch {}", count, first, epoch);
  const data::Permutation order(sequences(), data::random_bits(data::key_for(Draw::kEpoch, options_.seed), epoch));
  std::vector<Sequence> result;
  for (int64_t i = first; i < sequences() && i - first < count; ++i) {
    const int64_t place = options_.shuffle ? static_cast<int64_t>(order(i)) : i;
    if (options_.pairs) {
      result.push_back(pair(place));
      continue;
    }
    Sequence& sequence = result.emplace_back();
    for (uint32_t j = packing_.starts[place]; j < packing_.starts[place + 1]; ++j) {
      sequence.push_back(row(packing_.rows[j], epoch));
    }
  }
  return result;
}

Sequence Dataset::pair(int64_t index) const {
  if (!options_.pairs) fail("these rows are not pairs");
  return {stored_row(entries_.at(2 * index)), stored_row(entries_.at(2 * index + 1))};
}

Row Dataset::row(int64_t index, int64_t epoch) const {
  const Entry& entry = entries_.at(index * sides());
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
  const std::string_view row = options_.pairs ? "pair" : "row";
  std::string line = fmt::format("{}, {}, {}", counted(stats_.rows, row), counted(stats_.tokens, "token"),
                                 counted(stats_.targets, "target"));
  line += options_.pairs ? fmt::format(", each side within {}", options_.seq_len)
                         : fmt::format(", in {} of {} ({}% full)", counted(sequences(), "sequence"), options_.seq_len,
                                       100 * stats_.tokens / (sequences() * options_.seq_len));
  if (stats_.split_rows > 0) line += fmt::format("; {} split", counted(stats_.split_rows, "long text"));
  if (stats_.truncated_rows > 0) line += fmt::format("; {} truncated", counted(stats_.truncated_rows, row));
  if (stats_.dropped_rows > 0) line += fmt::format("; {} dropped", counted(stats_.dropped_rows, row));
  if (stats_.held_out_rows > 0) line += fmt::format("; {} held out", counted(stats_.held_out_rows, row));
  return line;
}

}  // namespace spillway

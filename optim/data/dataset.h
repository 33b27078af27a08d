#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "optim/data/data_options.h"
#include "optim/data/packing.h"
#include "runtime/base/error.h"
#include "runtime/base/row.h"

namespace spillway {

namespace data {
class Corpus;
class Masking;
}  // namespace data

// A pair of a chosen and a rejected answer counts as one row, with the tokens and targets of both sides.
struct DataStats {
  // What is trained on.
  int64_t rows = 0;
  int64_t tokens = 0;
  int64_t targets = 0;
  int64_t sequences = 0;

  // What became of the sources. All zero in a held-out share.
  int64_t rows_read = 0;
  int64_t split_rows = 0;  // Long texts, each cut into several rows with nothing lost.
  int64_t truncated_rows = 0;
  int64_t truncated_tokens = 0;
  int64_t dropped_rows = 0;           // Left with no target,
  int64_t dropped_by_truncation = 0;  // and those of them that had one beyond the sequence length.
  int64_t held_out_rows = 0;
};

// The rows of some sources, cut to the sequence length and packed. The tokens stay in memory-mapped files. If the rows
// are pairs, each sequence is one of them: its chosen side and then its rejected one.
class Dataset {
 public:
  // Warns of truncated and dropped rows, and refuses a source that has none left.
  static Dataset open(const data::Corpus& corpus, const DataOptions& options, const Notify& notify);
  // Tokenizes the sources first, or finds them in the cache.
  static Dataset open(const DataOptions& options, const Notify& notify);

  // Full rows of random tokens, for benchmarks.
  static Dataset random(int64_t sequences, int64_t seq_len, int64_t vocabulary, uint64_t seed);

  // Moves a share of the rows (at least one, never all), chosen by the seed, into a dataset that is not shuffled.
  // Copies of a row count once, and go with it.
  Dataset hold_out(double share, uint64_t seed);

  // The same in every epoch.
  int64_t sequences() const { return stats_.sequences; }

  // Sequences [first, first + count) of an epoch, or fewer at its end. Depends on nothing but the arguments, so a run
  // resumes from a step number. The views are valid while this dataset lives.
  std::vector<Sequence> batch(int64_t epoch, int64_t first, int64_t count) const;

  // Both go in file order, before packing: `index` is below stats().rows. Only the masks of a masked model vary by
  // epoch.
  Row row(int64_t index, int64_t epoch = 0) const;  // Of a pair, the chosen side.
  Sequence pair(int64_t index) const;
  bool has_pairs() const { return options_.pairs; }

  // The tokens of the fullest sequence of any epoch, and of the longest row or side of a pair.
  int64_t longest_sequence() const { return longest_sequence_; }
  int64_t longest_row() const { return longest_row_; }
  int64_t typical_row() const { return typical_row_; }  // The mean, over tokens, of their row's length.

  // Of the ids and labels trained on, in file order. How the file was saved does not change it.
  std::string fingerprint() const;

  const DataStats& stats() const { return stats_; }
  std::string describe() const;

 private:
  struct Entry {
    const int32_t* ids;
    const int32_t* labels;
    int32_t length;
    int32_t targets;
    bool is_piece = false;  // Of a long text.
  };

  Dataset() = default;
  void arrange();
  size_t sides() const { return options_.pairs ? 2 : 1; }
  std::vector<uint32_t> distinct_numbers() const;
  static Row stored_row(const Entry& entry);

  DataOptions options_;
  std::vector<std::shared_ptr<const void>> storage_;
  std::shared_ptr<const data::Masking> masking_;  // Null where rows are used as they are stored.
  std::vector<Entry> entries_;                    // Two for each pair.
  Packing packing_;
  DataStats stats_;
  int64_t longest_sequence_ = 0;
  int64_t longest_row_ = 0;
  int64_t typical_row_ = 0;
  uint64_t fingerprint_ = 0;
};

}  // namespace spillway

#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <string>
#include <vector>

#include "optim/data/packing.h"
#include "runtime/base/error.h"
#include "runtime/base/row.h"

namespace spillway {

namespace data {
class Masking;
}

struct DataOptions {
  std::filesystem::path file;          // JSONL, a JSON array, plain text or a token file.
  std::filesystem::path model_folder;  // Holds the tokenizer. Rows of input_ids and token files need none.
  int64_t vocabulary = 0;
  int64_t seq_len = 0;
  bool pack = true;
  bool shuffle = true;
  uint64_t seed = 0;
  bool causal = true;  // False for a model that does not shift its labels, so that a row's first can be a target.
};

struct DataStats {
  // What is trained on.
  int64_t rows = 0;
  int64_t tokens = 0;
  int64_t targets = 0;
  int64_t sequences = 0;

  // What became of the file. All zero in a held-out share.
  int64_t rows_read = 0;
  int64_t split_rows = 0;  // Long texts, each cut into several rows with nothing lost.
  int64_t truncated_rows = 0;
  int64_t truncated_tokens = 0;
  int64_t dropped_rows = 0;           // Left with no target,
  int64_t dropped_by_truncation = 0;  // and those of them that had one beyond the sequence length.
  int64_t first_truncated_line = 0;
  int64_t first_dropped_line = 0;
  int64_t held_out_rows = 0;
};

// The rows of a file, cut to the sequence length and packed. The tokens stay in a memory-mapped file.
class Dataset {
 public:
  // Tokenizes the file, or finds it in the cache. Warns of truncated and dropped rows, and refuses if none is left.
  static Dataset open(const DataOptions& options, const Notify& notify);

  // Full rows of random tokens, for benchmarks.
  static Dataset random(int64_t sequences, int64_t seq_len, int64_t vocabulary, uint64_t seed);

  // Moves a share of the rows (at least one, never all), chosen by the seed, into a dataset that is not shuffled.
  Dataset hold_out(double share, uint64_t seed);

  // The same in every epoch.
  int64_t sequences() const { return stats_.sequences; }

  // Sequences [first, first + count) of an epoch, or fewer at its end. Depends on nothing but the arguments, so a run
  // resumes from a step number. The views are valid while this dataset lives.
  std::vector<Sequence> batch(int64_t epoch, int64_t first, int64_t count) const;

  // In file order, before packing: `index` is below stats().rows. Only the masks of a masked model vary by epoch.
  Row row(int64_t index, int64_t epoch = 0) const;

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
  static Row stored_row(const Entry& entry);

  DataOptions options_;
  std::shared_ptr<const void> storage_;
  std::shared_ptr<const data::Masking> masking_;  // Null where rows are used as they are stored.
  std::vector<Entry> entries_;
  Packing packing_;
  DataStats stats_;
  uint64_t fingerprint_ = 0;
};

}  // namespace spillway

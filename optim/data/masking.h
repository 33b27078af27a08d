#pragma once

#include <cstdint>
#include <vector>

#include "optim/data/data_options.h"
#include "optim/data/token_file.h"
#include "runtime/base/error.h"
#include "runtime/base/row.h"

namespace spillway::data {

// Whether every target is the token that stands at its place, so that a masked model would only have to copy it.
bool shows_its_targets(const TokenFile& tokens);

struct SpecialTokens {
  int32_t mask = 0;
  int32_t vocabulary = 0;      // Random replacements lie below this.
  std::vector<int32_t> all;    // These are never hidden.
  std::vector<int32_t> start;  // The frame that the tokenizer puts around a text.
  std::vector<int32_t> end;
};

// BERT's masking. Of a row's targets 15% remain targets, and at least one. Each of those becomes the mask token with
// probability 0.8, a random token with 0.1, and otherwise stays.
class Masking {
 public:
  explicit Masking(SpecialTokens tokens);

  // Refuses a model folder without a tokenizer, or whose tokenizer has no mask token.
  static Masking of_tokenizer(const DataOptions& options, const Notify& notify);

  int32_t mask_id() const { return tokens_.mask; }
  size_t frame_size() const { return tokens_.start.size() + tokens_.end.size(); }

  // Both are the same under every key.
  int64_t targets(const Row& row) const;
  int32_t framed_length(const Row& row) const;

  // A row that owns its tokens. With `frame`, it gets the start and the end that it lacks.
  Row apply(const Row& row, bool frame, uint64_t key) const;

 private:
  bool is_candidate(int32_t label) const;
  int64_t candidates(const Row& row) const;
  std::span<const int32_t> missing_start(const Row& row) const;
  std::span<const int32_t> missing_end(const Row& row) const;

  SpecialTokens tokens_;
};

}  // namespace spillway::data

#pragma once

#include <functional>
#include <span>
#include <string>
#include <vector>

#include "optim/data/chat_tokens.h"
#include "optim/data/data_options.h"
#include "optim/data/source.h"
#include "optim/data/token_file.h"

namespace spillway::data {

// The tokens of one source.
struct CorpusPart {
  Source source;
  TokenFile tokens;

  // Each row as often as the weight says: all in order for each whole, and then a fixed random share for a fraction. A
  // row is one record, or the two sides of a pair.
  void for_each_row(const std::function<void(std::span<const TokenRecord>)>& visit) const;

  // For messages: "rows.jsonl:7".
  std::string place_of(const TokenRecord& record) const;
};

// The whole rows of all sources, before a sequence length is chosen.
class Corpus {
 public:
  // Refuses pairs unless `options` ask for them, and anything else if they do.
  Corpus(const DataOptions& options, const Notify& notify);

  const std::vector<CorpusPart>& parts() const { return parts_; }

  // The length of the longest row that has a target, would lose by being cut, and is within `limit`. 0 if none is.
  int64_t longest_row_within(int64_t limit) const;

  ChatTokens chat_tokens(const std::filesystem::path& model_folder) const;

 private:
  std::vector<CorpusPart> parts_;
};

}  // namespace spillway::data

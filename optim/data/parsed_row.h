#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "optim/data/json_rows.h"

namespace spillway::data {

struct IdRow {
  std::vector<int32_t> ids;
  std::vector<int32_t> labels;
  uint16_t flags = 0;  // Of its record in a token file.
};

// The ids that a row gives: one list, two for a pair, or none if it is text or a chat, for the tokenizer. Refuses a row
// that is not valid JSON, has none of the known keys, or has ill-formed ids, labels or masks.
std::vector<IdRow> parse_row(const JsonRow& text, const std::string& file, bool is_pair);

}  // namespace spillway::data

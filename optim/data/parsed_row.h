#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "optim/data/json_rows.h"

namespace spillway::data {

struct ParsedRow {
  bool has_tokens = false;  // If not, the row is text or a chat, for the tokenizer.
  std::vector<int32_t> ids;
  std::vector<int32_t> labels;
};

// Refuses a row that is not valid JSON, has none of the known keys, or has ill-formed ids, labels or masks.
ParsedRow parse_row(const JsonRow& text, const std::string& file);

}  // namespace spillway::data

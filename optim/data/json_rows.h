#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "optim/data/text_input.h"
#include "runtime/base/units.h"

namespace spillway::data {

constexpr int64_t kMaxRowBytes = 64 * kMiB;
constexpr int kMaxNesting = 128;

struct JsonRow {
  std::string text;
  int64_t line = 0;  // Where it starts.
};

// Cuts JSONL, indented objects or a JSON array into the text of its rows, holding one at a time. It only matches
// brackets: whether a row is valid JSON is for the parser to say.
class JsonRows {
 public:
  explicit JsonRows(TextInput& input) : input_(input) {}

  std::optional<JsonRow> next();

 private:
  static constexpr int kEnd = -1;

  int peek();
  void advance();
  bool find_row();
  void take(JsonRow& row);
  bool take_string(JsonRow& row);

  TextInput& input_;
  std::string block_;
  size_t position_ = 0;
  int64_t line_ = 1;
  bool after_return_ = false;
  int64_t array_line_ = 0;  // Where the array of rows opened, or 0 outside one.
};

}  // namespace spillway::data

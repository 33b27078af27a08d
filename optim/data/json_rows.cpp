#include "optim/data/json_rows.h"

#include "runtime/base/error.h"
#include "runtime/base/printable.h"

namespace spillway::data {
namespace {

bool is_space(int c) { return c == ' ' || c == '\t' || c == '\n' || c == '\r'; }

// Joining files leaves those between rows too.
bool is_of_byte_order_mark(int c) { return c == 0xef || c == 0xbb || c == 0xbf; }

// Python writes these for a missing number, mostly in columns that training never reads.
void replace_non_numbers(std::string& text) {
  for (const std::string_view word : {"NaN", "-Infinity", "Infinity"}) {
    if (text.ends_with(word)) text.replace(text.size() - word.size(), word.size(), "null");
  }
}

}  // namespace

int JsonRows::peek() {
  if (position_ == block_.size()) {
    block_ = input_.next();
    position_ = 0;
  }
  return block_.empty() ? kEnd : static_cast<uint8_t>(block_[position_]);
}

void JsonRows::advance() {
  const char c = block_[position_++];
  line_ += c == '\r' || (c == '\n' && !after_return_);
  after_return_ = c == '\r';
}

bool JsonRows::find_row() {
  for (int c; (c = peek()) != kEnd; advance()) {
    const std::string_view rest = std::string_view(block_).substr(position_);
    if (c == '{') return true;
    if (c == '[' && array_line_ == 0) {
      array_line_ = line_;
    } else if (c == ']' && array_line_ != 0) {
      array_line_ = 0;
    } else if (!is_space(c) && c != ',' && !is_of_byte_order_mark(c)) {
      refuse(R"({}:{}: a row must be a JSON object such as {{"text": "..."}}, but here is: {})", input_.name(), line_,
             printable(rest.substr(0, rest.find_first_of("\r\n")), 40));
    }
  }
  if (array_line_ != 0) {
    refuse("{}:{}: the array that opens here is never closed; is the file cut short?", input_.name(), array_line_);
  }
  return false;
}

void JsonRows::take(JsonRow& row) {
  if (std::ssize(row.text) == kMaxRowBytes) {
    refuse("{}:{}: the row is longer than the limit of {}; split it, or give long text as a plain text file",
           input_.name(), row.line, format_bytes(kMaxRowBytes));
  }
  row.text += block_[position_];
  advance();
}

// From after the opening quote. False if the line ends first.
bool JsonRows::take_string(JsonRow& row) {
  bool escaped = false;
  for (int c; (c = peek()) != kEnd && c != '\n' && c != '\r';) {
    take(row);
    if (c == '"' && !escaped) return true;
    escaped = c == '\\' && !escaped;
  }
  return false;
}

std::optional<JsonRow> JsonRows::next() {
  if (!find_row()) return std::nullopt;
  JsonRow row{.line = line_};
  int depth = 0;
  int previous = ',';
  for (int c; (c = peek()) != kEnd;) {
    // An object cannot start here, so this is the next row and ours is broken: do not swallow the rest of the file.
    if (c == '{' && previous != ',' && previous != ':' && previous != '[') break;
    take(row);
    if (c == '"' && !take_string(row)) break;
    if (c == 'N' || c == 'y') replace_non_numbers(row.text);
    if ((c == '{' || c == '[') && ++depth > kMaxNesting) {
      refuse("{}:{}: the row is nested deeper than the limit of {}; flatten it", input_.name(), row.line, kMaxNesting);
    }
    if ((c == '}' || c == ']') && --depth == 0) break;
    if (!is_space(c)) previous = c;
  }
  return row;
}

}  // namespace spillway::data

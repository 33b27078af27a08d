#pragma once

#include <cstdint>
#include <memory>
#include <string>

#include "optim/data/file.h"

namespace spillway::data {

// A file as UTF-8 with \n line ends and no byte-order mark, however it was saved: UTF-8, UTF-16 or UTF-32, with LF,
// CRLF or CR. Refuses archives, tables and other encodings, saying how to convert them.
class TextInput {
 public:
  explicit TextInput(const File& file);

  // Some more whole characters. Empty only at the end.
  std::string next();

  const std::string& name() const { return file_.name(); }
  int64_t bytes_read() const { return offset_; }

 private:
  std::string convert(std::string raw);
  std::string normalise(std::string_view text, bool last);

  const File& file_;
  std::unique_ptr<void, int (*)(void*)> converter_;  // Null for UTF-8.
  std::string unfinished_;                           // The start of a character that a block's end cut.
  int64_t offset_ = 0;
  int64_t line_ = 1;
  bool after_return_ = false;
};

}  // namespace spillway::data

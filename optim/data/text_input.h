#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>

#include "optim/data/python.h"
#include "runtime/io/file.h"

namespace spillway::data {

// Data files as UTF-8, one after another: JSON rows, each on its own line of the file, or plain text. JSON in UTF-8 is
// read as it is. Python unpacks, decodes and converts all else.
class TextInput {
 public:
  explicit TextInput(Notify notify) : notify_(std::move(notify)) {}

  void open(const std::filesystem::path& path);

  // Empty only at the end of the file. Plain text comes in whole characters.
  std::string next();

  bool has_rows() const { return has_rows_; }
  const std::string& name() const { return name_; }  // Safe to print.
  int64_t bytes_read() const { return offset_; }

 private:
  Notify notify_;
  std::optional<Python> python_;
  std::optional<File> json_;
  std::string name_;
  int64_t offset_ = 0;
  bool has_rows_ = false;
};

// Whether a file starts as JSON rows in UTF-8 do.
bool is_plain_json(const File& file);

// A small text file as UTF-8 without a byte-order mark, however it was saved.
std::string read_as_utf8(const std::filesystem::path& path, int64_t max_bytes);

}  // namespace spillway::data

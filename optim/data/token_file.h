#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <string>

#include "optim/data/file.h"

// The format is described in docs/data.md.
namespace spillway::data {

constexpr uint32_t kTokenFileVersion = 1;

// A row of the source, whatever its length.
struct TokenRecord {
  std::span<const int32_t> ids;
  std::span<const int32_t> labels;  // As many as the ids.
  int64_t line = 0;                 // In the source, or 0 for a whole text file.
  bool is_text = false;             // Running text, which may be cut anywhere.
};

bool is_token_file(const File& file);

// Writes as it goes, so memory does not grow with the data.
class TokenWriter {
 public:
  explicit TokenWriter(const File& file);

  void add(const TokenRecord& record);

  // Lengthens the last record, whose labels must be its ids.
  void extend(std::span<const int32_t> ids);

  // `tokenizer` is the hash of the tokenizer's files, or 0 if none was used.
  void finish(uint64_t tokenizer);

 private:
  void append(std::string_view bytes);
  void flush();

  const File& file_;
  std::string buffer_;
  int64_t flushed_;
  int64_t last_record_ = 0;
  uint64_t last_length_ = 0;
  uint64_t records_ = 0;
  uint64_t tokens_ = 0;
};

// A token file mapped into memory. Copies share the mapping.
class TokenFile {
 public:
  // Refuses a file that is cut short, damaged or of another version.
  explicit TokenFile(const File& file);

  // Refuses a record that does not lie within the file.
  void for_each(const std::function<void(const TokenRecord&)>& visit) const;

  // Lets go of the pages read so far, so that a pass over a large file does not show as memory in use. Views stay
  // valid.
  void release_pages() const;

  uint64_t tokenizer() const { return tokenizer_; }
  std::shared_ptr<const void> storage() const { return mapping_; }

 private:
  std::string name_;
  std::shared_ptr<const char> mapping_;
  int64_t bytes_;
  uint64_t records_ = 0;
  uint64_t tokens_ = 0;
  uint64_t tokenizer_ = 0;
};

}  // namespace spillway::data

#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <string>

#include "runtime/io/file.h"

// The format is described in docs/data.md.
namespace spillway::data {

constexpr uint32_t kTokenFileVersion = 2;

// A row of the source, or one side of a pair, whatever its length.
struct TokenRecord {
  static constexpr uint16_t kText = 2;  // Running text, which may be cut anywhere.
  static constexpr uint16_t kChat = 4;
  static constexpr uint16_t kEndsTurn = 8;  // Its last target is a token at which generation must stop.
  static constexpr uint16_t kChosen = 16;   // The next record is the rejected side.
  static constexpr uint16_t kRejected = 32;
  static constexpr uint16_t kOtherStops =
      64;  // Every run of its targets ends in such a token, and not all in the same.

  std::span<const int32_t> ids;
  std::span<const int32_t> labels;  // As many as the ids.
  int64_t line = 0;                 // In the source, or 0 for a whole text file.
  uint16_t flags = 0;
  size_t shard = 0;  // Which of the source's files it is from, counting from 1. 0 if that is not known.

  bool is(uint16_t flag) const { return (flags & flag) != 0; }
};

// What the tokens were made with. Both are 0 if no tokenizer was needed.
struct TokenOrigin {
  uint64_t tokenizer = 0;
  uint32_t chat_template = 0;
};

bool is_token_file(const File& file);

// Writes as it goes, so memory does not grow with the data.
class TokenWriter {
 public:
  explicit TokenWriter(File& file);

  void add(const TokenRecord& record);

  // Lengthens the last record, whose labels must be its ids.
  void extend(std::span<const int32_t> ids);

  void finish(const TokenOrigin& origin);

 private:
  void append(std::string_view bytes);
  void flush();

  File& file_;
  std::string buffer_;
  int64_t flushed_;
  int64_t last_record_ = 0;
  uint64_t last_length_ = 0;
  uint64_t records_ = 0;
  uint64_t tokens_ = 0;
};

// A token file mapped into memory. Copies share the mapping, and keep the file open and so any lock on it.
class TokenFile {
 public:
  // Refuses a file that is cut short, damaged or of another version. Nothing may change the file afterwards.
  TokenFile(const File& file, std::string name);

  // Refuses a record that does not lie within the file, and half a pair.
  void for_each(const std::function<void(const TokenRecord&)>& visit) const;

  // Lets go of the pages read so far, so that a pass over a large file does not show as memory in use. Views stay
  // valid.
  void release_pages() const;

  uint32_t version() const { return version_; }
  int64_t records() const { return static_cast<int64_t>(records_); }
  const TokenOrigin& origin() const { return origin_; }
  std::shared_ptr<const void> storage() const { return mapping_; }

 private:
  std::string name_;
  std::shared_ptr<const char> mapping_;
  int64_t bytes_;
  uint64_t records_ = 0;
  uint64_t tokens_ = 0;
  uint32_t version_ = 0;
  TokenOrigin origin_;
};

}  // namespace spillway::data

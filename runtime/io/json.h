#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <nlohmann/json_fwd.hpp>
#include <string>
#include <string_view>
#include <vector>

#include "runtime/base/units.h"

namespace spillway {

constexpr int64_t kMaxJsonBytes = 100 * kMiB;
constexpr int kMaxJsonDepth = 64;
constexpr int64_t kMaxJsonValues = 8'000'000;

// A read-only value in a JSON document that knows where it is, so that a wrong type or range is refused with the file,
// the key and the value. A key that is not there gives a value too, for which `exists` is false.
class Json {
 public:
  // Both skip a byte-order mark and hold to the limits above. `origin` names the text in messages.
  static Json read(const std::filesystem::path& path);
  static Json parse(std::string_view text, std::string origin);

  bool exists() const { return value_ != nullptr; }
  bool is_set() const;  // It exists and is not null.

  // An object that is not set has no members.
  Json operator[](const std::string& key) const;
  std::vector<std::string> keys() const;
  std::vector<Json> items(int64_t most) const;

  int64_t integer(int64_t least, int64_t most) const;
  double number() const;
  double positive() const;
  bool boolean() const;
  std::string text() const;

  // For callers that go on to edit a copy. The value must exist.
  const nlohmann::json& value() const { return *value_; }

  // Refuses with "<origin>: <key> is <value>; <why>".
  [[noreturn]] void reject(std::string_view why) const;

 private:
  struct Document;
  Json(std::shared_ptr<const Document> document, const nlohmann::json* value, std::string key);

  std::shared_ptr<const Document> document_;
  const nlohmann::json* value_;
  std::string key_;
};

// The text without the UTF-8 byte-order mark that some editors put first.
std::string_view without_byte_order_mark(std::string_view text);

}  // namespace spillway

#include "runtime/io/json.h"

#include <nlohmann/json.hpp>
#include <utility>

#include "runtime/base/error.h"
#include "runtime/io/file.h"

namespace spillway {
namespace {

// Runs before the parser, which would take many times the text's size in memory to find the same.
void check_limits(std::string_view text, const std::string& origin) {
  int64_t depth = 0;
  int64_t values = 1;
  bool quoted = false;
  for (size_t i = 0; i < text.size(); ++i) {
    const char c = text[i];
    if (c == '"') quoted = !quoted;
    if (quoted) {
      if (c == '\\') ++i;
      continue;
    }
    const bool opens = c == '[' || c == '{';
    if (c == ']' || c == '}') --depth;
    if (opens && ++depth > kMaxJsonDepth) {
      refuse("{} is nested deeper than the limit of {}; check that it is the right file", origin, kMaxJsonDepth);
    }
    if ((opens || c == ',') && ++values > kMaxJsonValues) {
      refuse("{} has more than the limit of {} values; check that it is the right file", origin, kMaxJsonValues);
    }
  }
}

std::string shorten(std::string_view text, size_t most) {
  return text.size() <= most ? std::string(text) : fmt::format("{}...", text.substr(0, most));
}

}  // namespace

struct Json::Document {
  nlohmann::json root;
  std::string origin;
};

Json::Json(std::shared_ptr<const Document> document, const nlohmann::json* value, std::string key)
    : document_(std::move(document)), value_(value), key_(std::move(key)) {}

Json Json::read(const std::filesystem::path& path) { return parse(read_text(path, kMaxJsonBytes), path.string()); }

Json Json::parse(std::string_view text, std::string origin) {
  if (text.starts_with("\xff\xfe") || text.starts_with("\xfe\xff")) refuse("{} is UTF-16; save it as UTF-8", origin);
  check_limits(text, origin);
  const auto document = std::make_shared<Document>(Document{nullptr, std::move(origin)});
  try {
    document->root = nlohmann::json::parse(without_byte_order_mark(text));
  } catch (const nlohmann::json::exception& error) {
    const std::string_view message = error.what();  // "[json.exception...] parse error at line 3, column 7: ..."
    refuse("{} is not valid JSON: {}", document->origin, shorten(message.substr(message.find(' ') + 1), 240));
  }
  return {document, &document->root, ""};
}

bool Json::is_set() const { return exists() && !value_->is_null(); }

Json Json::operator[](const std::string& key) const {
  if (is_set() && !value_->is_object()) reject("it must be an object");
  const nlohmann::json* member = nullptr;
  if (is_set()) {
    if (const auto found = value_->find(key); found != value_->end()) member = &*found;
  }
  return {document_, member, key_.empty() ? key : key_ + "." + key};
}

std::vector<std::string> Json::keys() const {
  if (!is_set()) return {};
  if (!value_->is_object()) reject("it must be an object");
  std::vector<std::string> keys;
  for (const auto& member : value_->items()) keys.push_back(member.key());
  return keys;
}

std::vector<Json> Json::items(int64_t most) const {
  if (!exists() || !value_->is_array()) reject("it must be a list");
  if (std::cmp_greater(value_->size(), most)) reject(fmt::format("it must have at most {} items", most));
  std::vector<Json> items;
  for (const nlohmann::json& item : *value_) {
    items.push_back({document_, &item, fmt::format("{}[{}]", key_, items.size())});
  }
  return items;
}

int64_t Json::integer(int64_t least, int64_t most) const {
  if (exists() && value_->is_number_integer()) {
    const auto value = value_->get<int64_t>();
    const bool wrapped = value < 0 && value_->is_number_unsigned();
    if (!wrapped && value >= least && value <= most) return value;
  }
  reject(fmt::format("it must be a whole number from {} to {}", least, most));
}

double Json::number() const {
  if (!exists() || !value_->is_number()) reject("it must be a number");
  return value_->get<double>();
}

double Json::positive() const {
  if (number() <= 0) reject("it must be above 0");
  return number();
}

bool Json::boolean() const {
  if (!exists() || !value_->is_boolean()) reject("it must be true or false");
  return value_->get<bool>();
}

std::string Json::text() const {
  if (!exists() || !value_->is_string()) reject("it must be a string");
  return value_->get<std::string>();
}

void Json::reject(std::string_view why) const {
  refuse("{}: {} is {}; {}", document_->origin, key_.empty() ? "the content" : shorten(key_, 200),
         exists() ? shorten(value_->dump(-1, ' ', /*ensure_ascii=*/true), 120) : "missing", why);
}

std::string_view without_byte_order_mark(std::string_view text) {
  return text.starts_with("\xef\xbb\xbf") ? text.substr(3) : text;
}

}  // namespace spillway

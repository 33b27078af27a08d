#include "runtime/base/printable.h"

#include <fmt/core.h>

#include <cstdint>

namespace spillway {
namespace {

uint32_t code_point(std::string_view character) {
  uint32_t code = static_cast<uint8_t>(character[0]);
  if (character.size() == 1) return code;
  code &= 0x7fu >> character.size();
  for (const char byte : character.substr(1)) code = code << 6 | (byte & 0x3f);
  return code;
}

bool needs_escape(uint32_t code) {
  const bool control = code < 0x20 || (code >= 0x7f && code <= 0x9f);
  const bool direction = (code >= 0x2028 && code <= 0x202e) || (code >= 0x2066 && code <= 0x2069);
  return control || direction || code == U'⟦' || code == U'⟧';
}

}  // namespace

size_t utf8_length(std::string_view text) {
  if (text.empty()) return 0;
  const auto lead = static_cast<uint8_t>(text[0]);
  if (lead < 0x80) return 1;
  const size_t length = lead < 0xe0 ? 2 : lead < 0xf0 ? 3 : 4;
  if (lead < 0xc2 || lead > 0xf4 || text.size() < length) return 0;
  for (const char byte : text.substr(1, length - 1)) {
    if ((byte & 0xc0) != 0x80) return 0;
  }
  const uint32_t code = code_point(text.substr(0, length));
  const bool overlong = (length == 3 && code < 0x800) || (length == 4 && code < 0x10000);
  const bool surrogate = code >= 0xd800 && code <= 0xdfff;
  return overlong || surrogate || code > 0x10ffff ? 0 : length;
}

std::string printable(std::string_view text, size_t limit) {
  std::string result;
  while (!text.empty() && result.size() < limit) {
    const std::string_view character = text.substr(0, utf8_length(text));
    if (character.empty()) {
      result += fmt::format("\\x{:02x}", static_cast<uint8_t>(text[0]));
    } else if (character == "\n") {
      result += "\\n";
    } else if (character == "\t") {
      result += "\\t";
    } else if (needs_escape(code_point(character))) {
      result += fmt::format("\\u{:04x}", code_point(character));
    } else {
      result += character;
    }
    text.remove_prefix(character.empty() ? 1 : character.size());
  }
  return text.empty() ? result : result + "...";
}

std::string printable_lines(std::string_view text) {
  std::string result;
  for (size_t end = 0; (end = text.find('\n')) != std::string_view::npos; text.remove_prefix(end + 1)) {
    result += printable(text.substr(0, end)) + '\n';
  }
  return result + printable(text);
}

}  // namespace spillway

#pragma once

#include <cstddef>
#include <string>
#include <string_view>

namespace spillway {

// The bytes of the well-formed UTF-8 character that `text` starts with, or 0.
size_t utf8_length(std::string_view text);

// Text that cannot steer a terminal: control characters, direction overrides, the preview's own brackets and bytes
// that are not UTF-8 become escapes such as \n and \u001b. Past about `limit` bytes it ends in "...".
std::string printable(std::string_view text, size_t limit = std::string::npos);

// The same for a whole message, which keeps its line ends.
std::string printable_lines(std::string_view text);

}  // namespace spillway

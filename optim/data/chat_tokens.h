#pragma once

#include <cstdint>
#include <vector>

namespace spillway {

// What tokenizing chats showed, for the model's rows and its export. Both are sorted, and empty without chats.
struct ChatTokens {
  std::vector<int32_t> ends_of_turn;  // With which the answers end.
  std::vector<int32_t> markup;        // The tokenizer's added tokens that occur in the rows.
};

}  // namespace spillway

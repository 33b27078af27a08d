#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <string_view>

struct XXH3_state_s;

namespace spillway {

// XXH3 (64 bits, seed 0) of bytes that arrive in pieces.
class Hash {
 public:
  Hash();
  Hash& add(std::string_view bytes);
  Hash& add(std::span<const std::byte> bytes);
  Hash& add(uint64_t number);
  uint64_t value() const;

 private:
  std::unique_ptr<XXH3_state_s, void (*)(XXH3_state_s*)> state_;
};

}  // namespace spillway

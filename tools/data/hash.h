#pragma once

#include <cstdint>
#include <memory>
#include <string_view>

struct XXH3_state_s;

namespace spillway::data {

// XXH3 (64 bits, seed 0) of bytes that arrive in pieces.
class Hash {
 public:
  Hash();
  Hash& add(std::string_view bytes);
  Hash& add(uint64_t number);
  uint64_t value() const;

 private:
  std::unique_ptr<XXH3_state_s, void (*)(XXH3_state_s*)> state_;
};

}  // namespace spillway::data

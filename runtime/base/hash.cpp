#include "runtime/base/hash.h"

#include <xxhash.h>

#include <new>

namespace spillway {

Hash::Hash() : state_(XXH3_createState(), [](XXH3_state_t* state) { XXH3_freeState(state); }) {
  if (!state_) throw std::bad_alloc();
  XXH3_64bits_reset(state_.get());
}

Hash& Hash::add(std::string_view bytes) { return add(std::as_bytes(std::span(bytes))); }

Hash& Hash::add(std::span<const std::byte> bytes) {
  XXH3_64bits_update(state_.get(), bytes.data(), bytes.size());
  return *this;
}

Hash& Hash::add(uint64_t number) {
  XXH3_64bits_update(state_.get(), &number, sizeof number);
  return *this;
}

uint64_t Hash::value() const { return XXH3_64bits_digest(state_.get()); }

}  // namespace spillway

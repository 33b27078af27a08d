#include "runtime/ranks/wire/wire.h"

#include "runtime/base/error.h"

namespace spillway {

void require_length(const Transfer& receive, int64_t sent, int64_t expected) {
  if (sent != expected)
    fail("rank {} sent {} bytes in {}, not {}", receive.message.peer, sent, receive.action, expected);
}

}  // namespace spillway

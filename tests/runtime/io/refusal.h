#pragma once

#include <gmock/gmock.h>

#include "runtime/base/error.h"

namespace spillway::test {

// Match a function that throws with a message that has all these parts.
template <class... Parts>
auto IsRefused(const Parts&... parts) {  // NOLINT(readability-identifier-naming): as gMock names matchers.
  return testing::ThrowsMessage<Refusal>(testing::AllOf(testing::HasSubstr(std::string(parts))...));
}

template <class... Parts>
auto Fails(const Parts&... parts) {  // NOLINT(readability-identifier-naming): as gMock names matchers.
  return testing::ThrowsMessage<Error>(testing::AllOf(testing::HasSubstr(std::string(parts))...));
}

}  // namespace spillway::test

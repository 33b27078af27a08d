#pragma once

#include <functional>
#include <string>

#include "optim/data/token_file.h"
#include "runtime/base/error.h"
#include "runtime/base/units.h"

namespace spillway::data {

// Token files up to this size are held in memory, where nothing can reach them.
constexpr int64_t kSmallTokenFile = 8 * kMiB;

// The entry of that key in the user's cache, which `write` makes if it is not there, or makes elsewhere if the cache
// cannot be written. Ranks that ask together wait for the first. Entries that were used longest ago then go, until the
// cache is within its limit, but none that any process still holds. `name` is for messages.
TokenFile through_cache(const std::string& key, const std::string& name, const std::function<void(File&)>& write,
                        const Notify& notify);

}  // namespace spillway::data

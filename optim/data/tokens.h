#pragma once

#include "optim/data/data_options.h"
#include "optim/data/source.h"
#include "optim/data/token_file.h"
#include "runtime/base/error.h"

namespace spillway::data {

// What a token file that is written now says it was made with.
TokenOrigin origin_of(const DataOptions& options);

// The tokens of a source, from the cache or made now. They are a copy, so its files may change or go once this returns.
// Refuses a token file that was made with another tokenizer.
TokenFile load_tokens(const Source& source, const DataOptions& options, const Notify& notify);

}  // namespace spillway::data

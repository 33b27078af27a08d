#pragma once

// What can be told of a model's tokenizer without running it.

#include <cstdint>
#include <filesystem>
#include <string>
#include <vector>

#include "optim/data/data_options.h"

namespace spillway::data {

bool has_tokenizer(const std::filesystem::path& folder);

// Of the bytes of the tokenizer's and the templates' files, as token files of version 1 hold it. 0 without a tokenizer.
uint64_t tokenizer_files_hash(const std::filesystem::path& folder);

// Of what each id means, so that saving the tokenizer again or changing its template keeps it. 0 without a tokenizer.
uint64_t vocabulary_hash(const std::filesystem::path& folder);

// The ids of the tokens that were added to the vocabulary, such as a chat's markup, sorted.
std::vector<int32_t> added_token_ids(const std::filesystem::path& folder);

// The chat templates that apply, joined.
std::string chat_template_text(const DataOptions& options);

}  // namespace spillway::data

#pragma once

// Rows of the embedding and the head for tokens that the model did not learn.

#include <memory>
#include <span>

#include "models/hf/model_files.h"
#include "models/hf/weights.h"

namespace spillway {

// Of the tokens that the tokenizer has beside those that it learned, ascending.
std::vector<int32_t> added_token_ids(const ModelFiles& files);

// With the added tokens that follow directly. Ids beyond a gap are those of another model's tokenizer.
int64_t vocabulary_for(std::span<const int32_t> added, int64_t stored);

ModelFiles with_vocabulary(ModelFiles files, int64_t stored, int64_t vocabulary);

// The stored tensors in the shapes of `tensors`. Each new row is the mean of the others, in the stored type, so a new
// token starts as likely as an average one and takes little from the rest.
std::shared_ptr<const TensorSource> with_new_rows(std::shared_ptr<const WeightFiles> stored,
                                                  const std::vector<TensorInfo>& tensors);

// Those of `tokens` that training never moved apart from the other `added` tokens, the last rows, the mean or zero.
std::vector<int32_t> untrained_tokens(const TensorSource& weights, const TensorInfo& table,
                                      std::span<const int32_t> tokens, std::span<const int32_t> added);

}  // namespace spillway

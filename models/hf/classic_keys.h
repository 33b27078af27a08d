#pragma once

// The kinds of value that the configs of GPT-2 and BERT share.

#include <fmt/core.h>

#include "models/families/classic.h"
#include "models/hf/config_values.h"

namespace spillway {

inline Gelu gelu_or(const Json& value, Gelu fallback) {
  if (!value.exists()) return fallback;
  const std::string name = value.text();
  if (name == "gelu" || name == "gelu_python") return Gelu::kErf;
  if (name == "gelu_new" || name == "gelu_fast" || name == "gelu_pytorch_tanh") return Gelu::kTanh;
  value.reject("only gelu and its tanh form, gelu_new, are implemented for this family");
}

inline float dropout_rate(const Json& value) {
  const float rate = magnitude_or(value, 0.1F);
  if (rate == 1) value.reject("that drops everything, so it must be below 1");
  return rate;
}

inline void require_setting(const Json& value, bool wanted) {
  if (value.exists() && is_on(value) != wanted) value.reject(fmt::format("only {} is implemented", wanted));
}

inline int heads_dividing(const Json& value, int64_t hidden) {
  const int heads = count_or(value, 12, kMaxCount);
  if (hidden % heads != 0) value.reject(fmt::format("{} heads must divide the hidden size of {}", heads, hidden));
  return heads;
}

}  // namespace spillway

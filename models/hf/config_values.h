#pragma once

// Reading single values of config.json, for every family.

#include <cstdint>
#include <limits>

#include "runtime/io/json.h"

namespace spillway {

// Far above any real model, and low enough that no size worked out from them overflows.
constexpr int64_t kMaxWidth = 1 << 24;
constexpr int kMaxCount = 1 << 14;
constexpr int kMaxPositions = std::numeric_limits<int>::max();

template <class T>
T count_or(const Json& value, T fallback, T most) {
  return value.exists() ? static_cast<T>(value.integer(1, most)) : fallback;
}

inline bool is_on(const Json& value) { return value.is_set() && value.boolean(); }

inline float magnitude_or(const Json& value, float fallback) {
  if (!value.exists()) return fallback;
  if (value.number() < 0 || value.number() > 1) value.reject("it must be from 0 to 1");
  return static_cast<float>(value.number());
}

inline float positive_or(const Json& value, float fallback) {
  return value.exists() ? static_cast<float>(value.positive()) : fallback;
}

inline int32_t read_padding_id(const Json& value, int64_t vocabulary) {
  if (!value.is_set()) return -1;
  // Early Llama conversions say -1, which PyTorch counts from the end.
  const int64_t id = value.integer(-vocabulary, vocabulary - 1);
  return static_cast<int32_t>(id < 0 ? id + vocabulary : id);
}

// For a size that transformers knows by two names.
inline Json aliased(const Json& config, const char* name, const char* alias) {
  if (!config[alias].exists()) return config[name];
  if (config[name].exists() && config[name].number() != config[alias].number()) {
    config[alias].reject(std::string("it must equal ") + name + ", which is another name for it");
  }
  return config[alias];
}

}  // namespace spillway

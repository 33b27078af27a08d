#pragma once

#include <cstdint>
#include <deque>
#include <functional>
#include <set>
#include <string>

#include "optim/data/python.h"
#include "runtime/base/error.h"
#include "runtime/base/units.h"

namespace spillway::data {

// How much of the file one request should carry.
constexpr int64_t kRequestBytes = 128 * kKiB;

// Tokenizer processes that take requests in turn. Each has one at a time, which bounds memory, and answers are handed
// over in the order of their requests, so the result does not depend on how many there are.
class TokenizerPool {
 public:
  using Consumer = std::function<void(const std::string& answer)>;

  TokenizerPool(const DataOptions& options, int64_t source_bytes, const Notify& notify);

  void submit(std::string_view request, std::initializer_list<std::string_view> fields, Consumer consume);
  void finish();

 private:
  void collect();

  std::set<std::string> notes_;  // Every process makes the same remarks; the user hears each once.
  std::deque<Python> processes_;
  std::deque<Consumer> unanswered_;
  size_t submitted_ = 0;
};

}  // namespace spillway::data

#pragma once

#include <cstdint>
#include <deque>
#include <filesystem>
#include <functional>
#include <set>
#include <string>

#include "optim/data/progress.h"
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

  TokenizerPool(const std::filesystem::path& model_folder, const File& source, Consumer consume, const Notify& notify);

  // `reached` is how far into the source this request goes.
  void submit(std::string_view request, std::string_view payload, int64_t reached);
  void finish();

 private:
  void collect();

  Consumer consume_;
  Progress progress_;
  std::set<std::string> notes_;  // Every process makes the same remarks; the user hears each once.
  std::deque<Python> processes_;
  std::deque<int64_t> unanswered_;
  size_t submitted_ = 0;
};

}  // namespace spillway::data

#include "optim/data/tokenizer_pool.h"

#include <algorithm>

#include "runtime/host/host.h"

namespace spillway::data {
namespace {

// Processes and not threads, because chat templates run in the interpreter. Starting one costs about as much as a
// few requests, and a large vocabulary takes some hundreds of MiB in each.
int64_t process_count(int64_t source_bytes) {
  const int64_t worthwhile = source_bytes / (4 * kRequestBytes);
  if (worthwhile <= 1) return 1;
  const int64_t room = host_memory_limit().available / kGiB;
  return std::clamp<int64_t>(std::min<int64_t>({worthwhile, room, Topology().cpus()}), 1, 16);
}

}  // namespace

TokenizerPool::TokenizerPool(const DataOptions& options, int64_t source_bytes, const Notify& notify) {
  const auto once = [this, notify](const std::string& note) {
    if (notes_.insert(note).second && notify) notify(note);
  };
  for (int64_t i = process_count(source_bytes); i > 0; --i) processes_.emplace_back(options, once);
  for (Python& process : processes_) process.send("load", {});
  for (Python& process : processes_) process.receive();
}

void TokenizerPool::submit(std::string_view request, std::initializer_list<std::string_view> fields, Consumer consume) {
  if (unanswered_.size() == processes_.size()) collect();
  processes_[submitted_++ % processes_.size()].send(request, fields);
  unanswered_.push_back(std::move(consume));
}

void TokenizerPool::finish() {
  while (!unanswered_.empty()) collect();
}

void TokenizerPool::collect() {
  unanswered_.front()(processes_[(submitted_ - unanswered_.size()) % processes_.size()].receive());
  unanswered_.pop_front();
}

}  // namespace spillway::data

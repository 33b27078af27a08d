#include "runtime/io/crew.h"

#include <utility>

namespace spillway {

Crew::Crew(int members) {
  threads_.reserve(members);
  for (int member = 0; member < members; ++member) threads_.emplace_back([this, member] { serve(member); });
}

Crew::~Crew() {
  {
    const std::lock_guard lock(mutex_);
    closing_ = true;
  }
  work_.notify_all();
  for (std::thread& thread : threads_) thread.join();
}

void Crew::run(int64_t parts, const Body& body) {
  const std::lock_guard turn(turn_);
  std::unique_lock lock(mutex_);
  body_ = &body;
  next_ = 0;
  parts_ = parts;
  if (parts == 1) {
    work_.notify_one();
  } else {
    work_.notify_all();
  }
  done_.wait(lock, [&] { return next_ == parts_ && busy_ == 0; });
  if (error_) std::rethrow_exception(std::exchange(error_, nullptr));
}

void Crew::serve(int member) {
  std::unique_lock lock(mutex_);
  while (true) {
    work_.wait(lock, [&] { return closing_ || next_ < parts_; });
    if (closing_) return;
    const int64_t part = next_++;
    ++busy_;
    lock.unlock();
    std::exception_ptr error;
    try {
      (*body_)(part, member);
    } catch (...) {
      error = std::current_exception();
    }
    lock.lock();
    if (error && !error_) {
      error_ = std::move(error);
      next_ = parts_;
    }
    if (--busy_ == 0 && next_ == parts_) done_.notify_one();
  }
}

}  // namespace spillway

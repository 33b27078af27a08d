#pragma once

#include <condition_variable>
#include <cstdint>
#include <exception>
#include <functional>
#include <mutex>
#include <thread>
#include <vector>

namespace spillway {

// Threads for calls that block. oneTBB's are one for each core, and the CPU's update needs them all.
class Crew {
 public:
  using Body = std::function<void(int64_t part, int member)>;

  explicit Crew(int members);
  ~Crew();
  Crew(const Crew&) = delete;
  Crew& operator=(const Crew&) = delete;

  // Returns when every part is done. After an error no more are begun, and it is thrown here. Callers take turns.
  void run(int64_t parts, const Body& body);

 private:
  void serve(int member);

  std::mutex turn_;
  std::mutex mutex_;
  std::condition_variable work_;
  std::condition_variable done_;
  const Body* body_ = nullptr;
  int64_t next_ = 0;
  int64_t parts_ = 0;
  int busy_ = 0;
  std::exception_ptr error_;
  bool closing_ = false;
  std::vector<std::thread> threads_;
};

}  // namespace spillway

#pragma once

#include <gmock/gmock.h>
#include <sys/types.h>

#include <functional>
#include <map>
#include <string>
#include <vector>

#include "tests/support/files.h"

namespace spillway::test {

// The program while it runs. It is killed if it still does when this ends.
class LiveProgram {
 public:
  // `arguments` are cut at spaces, and paths in them start from `folder`.
  LiveProgram(const std::filesystem::path& folder, const std::string& arguments);
  ~LiveProgram();
  LiveProgram(const LiveProgram&) = delete;
  LiveProgram& operator=(const LiveProgram&) = delete;

  // False if the program ended first.
  bool run_until(const std::function<bool()>& condition);
  void send(int signal) const;
  int wait();  // For the exit status, or the signal's number below zero.

  std::string output() const { return read_file(logs_ / "output"); }  // Both streams.
  int64_t peak_bytes() const { return peak_bytes_; }

 private:
  bool has_ended(int wait_flags);

  ScratchFolder logs_;
  pid_t id_ = 0;
  int status_ = 0;
  int64_t peak_bytes_ = 0;
};

// Runs in a folder that has the tiny Llama as `model` and its eight rows as `rows.jsonl`.
class RunFolderTest : public testing::Test {
 protected:
  using Files = std::map<std::string, std::string>;

  RunFolderTest();

  // Three steps an epoch, shuffled, with a warm-up. A flag in `flags` replaces the usual one.
  static std::string train(const std::string& out, const std::string& flags = "");

  // Returns the output.
  std::string run(const std::string& arguments, int expected_status = 0) const;

  // The metrics, without the times and the memory.
  std::vector<std::string> history(const std::string& out) const;
  std::vector<double> column(const std::string& out, const std::string& key) const;  // From the lines that have it.

  void expect_same_result(const std::string& out, const std::string& other) const;
  std::vector<int64_t> checkpoints(const std::string& out) const;
  Files files(const std::string& folder) const;

  ScratchFolder scratch_;
};

}  // namespace spillway::test

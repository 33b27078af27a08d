#pragma once

#include <filesystem>
#include <string>
#include <string_view>
#include <vector>

#include "tests/support/files.h"

namespace spillway::test {

struct Outcome {
  int status = 0;      // 128 + N if signal N killed it.
  std::string output;  // Standard output and error together.
};

// A program that runs beside the test, in a process group and with a TMPDIR of its own. It does not outlive the test.
class Command {
 public:
  // The program is looked up on the PATH; status 127 says that it is not there. `variables` are like "NAME=value".
  explicit Command(std::vector<std::string> words, std::vector<std::string> variables = {});
  ~Command();
  Command(const Command&) = delete;
  Command& operator=(const Command&) = delete;

  int process() const { return process_; }
  bool await_output(std::string_view text);  // False if it ends without.
  Outcome wait();

  // The processes that it started, at any depth, and that are still alive.
  std::vector<int> survivors() const;

 private:
  bool has_ended(int flags);

  ScratchFolder folder_;
  int process_ = 0;
  int status_ = -1;
};

}  // namespace spillway::test

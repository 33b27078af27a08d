#pragma once

#include <filesystem>
#include <functional>
#include <string>
#include <string_view>
#include <vector>

#include "tests/support/files.h"

namespace spillway::test {

struct Outcome {
  int status = 0;      // Below zero for the signal that killed it.
  std::string output;  // Standard output and, unless it is kept apart, standard error.
  std::string errors;
  int64_t peak_bytes = 0;
};

struct CommandOptions {
  std::filesystem::path folder;  // To run in.
  bool errors_apart = false;
  bool one_cpu = false;
};

// A program that runs beside the test, in a process group and with a TMPDIR of its own. It does not outlive the test.
class Command {
 public:
  // The program is looked up on the PATH; status 127 says that it is not there. `variables` are like "NAME=value", and
  // the first of a name wins.
  explicit Command(std::vector<std::string> words, std::vector<std::string> variables = {},
                   const CommandOptions& options = {});
  ~Command();
  Command(const Command&) = delete;
  Command& operator=(const Command&) = delete;

  int process() const { return process_; }
  void send(int signal) const;
  std::string output() const { return read_file(folder_ / "output"); }  // So far.

  // Both are false if it ends without.
  bool run_until(const std::function<bool()>& condition);
  bool await_output(std::string_view text);
  Outcome wait();

  // The processes that it started, at any depth, and that are still alive.
  std::vector<int> survivors() const;

 private:
  bool has_ended(int flags);

  ScratchFolder folder_;
  int process_ = 0;
  bool ended_ = false;
  Outcome outcome_;
};

}  // namespace spillway::test

#pragma once

#include <gmock/gmock.h>

#include <map>
#include <string>
#include <vector>

#include "tests/support/command.h"

namespace spillway::test {

// The program while it runs.
class LiveProgram : public Command {
 public:
  // `arguments` are cut at spaces, and paths in them start from `folder`.
  LiveProgram(const std::filesystem::path& folder, const std::string& arguments);

  int exit_status() { return wait().status; }
  int64_t peak_bytes() { return wait().peak_bytes; }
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

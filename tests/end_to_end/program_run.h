#pragma once

#include <string>
#include <vector>

#include "runtime/io/json.h"
#include "tests/support/files.h"

namespace spillway::test {

using Words = std::vector<std::string>;

// Cuts at spaces.
Words words(const std::string& text);

struct ProgramRun {
  int status = -1;  // Negative for the signal that ended it.
  std::string out;
  std::string err;
  int64_t peak_bytes = 0;
};

struct ProgramSetting {
  Words environment;  // "NAME=value"
  bool one_cpu = false;
};

// Runs the program in that folder, with its cache below it.
ProgramRun run_in(const ScratchFolder& folder, Words arguments, const ProgramSetting& setting = {});

// The lines of a metrics file that have a loss.
std::vector<Json> step_lines(const std::filesystem::path& metrics);

}  // namespace spillway::test

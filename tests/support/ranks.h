#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "runtime/ranks/world.h"
#include "tests/support/command.h"

namespace spillway::test {

using RankBody = std::function<void(World&)>;

struct RankOptions {
  bool on_gpu = false;
  double timeout_seconds = 300;
  std::vector<std::string> launcher;             // Such as mpirun with its flags, instead of what --nproc does.
  std::function<void(int rank)> before_joining;  // In each rank.
  Notify on_end;                                 // As in WorldOptions.
};

// Runs `body` on that many ranks, as real processes, and fails the test if it fails or throws on any:
//
//   TEST(Sums, AreEqual) { test::on_ranks(4, [](World& world) { EXPECT_EQ(world.size(), 4); }); }
//
// Each rank is this test program, filtered to the current case. So it repeats what comes before the call, passes over
// earlier calls, and exits at the end of `body`. In the ranks, temp_directory_path() is one new folder that they share.
void on_ranks(int ranks, const RankBody& body, const RankOptions& options = {});

// The same, for a case that judges the job itself, and so starts only one. The ranks exit as the program does.
std::unique_ptr<Command> start_ranks(int ranks, const RankBody& body, const RankOptions& options = {});

// For RankOptions::launcher: a plain mpirun on this machine, with further flags.
std::vector<std::string> mpirun(int ranks, const std::vector<std::string>& flags = {});

}  // namespace spillway::test

#include "runtime/ranks/launch/launch.h"

#include <cstdio>
#include <cstdlib>
#include <filesystem>
#include <fstream>

#include "runtime/base/error.h"
#include "runtime/ranks/job/launcher.h"
#include "runtime/ranks/launch/supervisor.h"

namespace spillway {
namespace {

std::vector<std::string> own_command() {
  std::vector<std::string> words;
  std::ifstream file("/proc/self/cmdline");
  for (std::string word; std::getline(file, word, '\0');) words.push_back(word);
  if (words.empty()) fail("cannot read /proc/self/cmdline to start the ranks; use mpirun instead");
  words.front() = std::filesystem::read_symlink("/proc/self/exe");
  return words;
}

}  // namespace

void launch_ranks(int ranks) {
  if (ranks < 1) refuse("--nproc is {}; give 1 or more", ranks);
  const std::optional<Launcher> launcher = find_launcher();
  if (!launcher) {
    if (ranks == 1) return;
    refuse_foreign_launcher();
    std::fflush(nullptr);
    std::_Exit(supervise(ranks, own_command()));
  }
  if (launcher->size != ranks) {
    refuse("--nproc is {}, but the launcher started {}; leave out --nproc under mpirun and srun", ranks,
           launcher->size);
  }
}

void report_exit(int status, const std::string& reason) {
  std::string prefix;
  try {
    if (const std::optional<Launcher> launcher = find_launcher(); launcher && launcher->size > 1) {
      if (!launcher->job_folder.empty() && tell_supervisor(*launcher, status, reason)) return;
      prefix = fmt::format("rank {}: ", launcher->rank);
    }
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): the reason matters more, and may be this very error.
  }
  std::fprintf(stderr, "spillway: %s%s\n", prefix.c_str(), reason.c_str());
}

}  // namespace spillway

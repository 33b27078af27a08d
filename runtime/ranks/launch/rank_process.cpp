#include "runtime/ranks/launch/rank_process.h"

#include <fcntl.h>
#include <signal.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cerrno>
#include <cstdlib>
#include <system_error>

#include "runtime/base/error.h"

namespace spillway {
namespace {

std::vector<char*> pointers_to(std::vector<std::string>& words) {
  std::vector<char*> pointers;
  pointers.reserve(words.size() + 1);
  for (std::string& word : words) pointers.push_back(word.data());
  pointers.push_back(nullptr);
  return pointers;
}

}  // namespace

RankProcess::RankProcess(const Launcher& launcher, std::vector<std::string> command) {
  std::vector<std::string> variables = {fmt::format("{}={}", kJobFolderVariable, launcher.job_folder.string()),
                                        fmt::format("{}={}", kRankVariable, launcher.rank),
                                        fmt::format("{}={}", kRanksVariable, launcher.size)};
  for (char* const* entry = environ; *entry != nullptr; ++entry) variables.emplace_back(*entry);
  const std::vector<char*> arguments = pointers_to(command);
  const std::vector<char*> environment = pointers_to(variables);
  const pid_t parent = getpid();

  process_ = fork();  // posix_spawn cannot tie the child's life to ours.
  if (process_ < 0) fail("cannot start rank {}: {}", launcher.rank, std::generic_category().message(errno));
  if (process_ > 0) return;
  setpgid(0, 0);  // Out of the terminal's reach, so that it gets each Ctrl-C once.
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  for (const int number : {SIGINT, SIGTERM}) signal(number, SIG_DFL);
  sigset_t none;
  sigemptyset(&none);
  sigprocmask(SIG_SETMASK, &none, nullptr);
  dup2(open("/dev/null", O_RDONLY | O_CLOEXEC), STDIN_FILENO);
  if (getppid() == parent) execve(arguments.front(), arguments.data(), environment.data());
  std::_Exit(127);
}

RankProcess::~RankProcess() {
  if (status_) return;
  send_signal(SIGKILL);
  TEMP_FAILURE_RETRY(waitpid(process_, nullptr, 0));
}

void RankProcess::send_signal(int signal) const {
  if (!status_) kill(process_, signal);
}

std::optional<int> RankProcess::status() {
  if (int raw = 0; !status_ && waitpid(process_, &raw, WNOHANG) == process_) {
    status_ = WIFEXITED(raw) ? WEXITSTATUS(raw) : -WTERMSIG(raw);
  }
  return status_;
}

}  // namespace spillway

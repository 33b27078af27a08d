#include "tests/support/command.h"

#include <fcntl.h>
#include <sched.h>
#include <signal.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <fstream>
#include <thread>

#include "runtime/base/error.h"
#include "runtime/base/units.h"

namespace spillway::test {
namespace {

std::vector<char*> pointers_to(std::vector<std::string>& words) {
  std::vector<char*> pointers;
  for (std::string& word : words) pointers.push_back(word.data());
  pointers.push_back(nullptr);
  return pointers;
}

bool keep_to_one_cpu() {
  cpu_set_t cpus;
  CPU_ZERO(&cpus);
  CPU_SET(sched_getcpu(), &cpus);
  return sched_setaffinity(0, sizeof cpus, &cpus) == 0;
}

int create(const std::filesystem::path& path) {
  return open(path.c_str(), O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0600);
}

}  // namespace

Command::Command(std::vector<std::string> words, std::vector<std::string> variables, const CommandOptions& options) {
  variables.push_back("TMPDIR=" + folder_.path().string());
  for (char** entry = environ; *entry != nullptr; ++entry) {
    const std::string_view text = *entry;
    const std::string_view name = text.substr(0, text.find('=') + 1);
    // GoogleTest's would make another test program take only a shard, or overwrite this one's report.
    if (name.starts_with("GTEST_")) continue;
    if (std::ranges::none_of(variables, [&](const std::string& set) { return set.starts_with(name); })) {
      variables.emplace_back(text);
    }
  }
  const std::vector<char*> arguments = pointers_to(words);
  const std::vector<char*> environment = pointers_to(variables);
  const int output = create(folder_ / "output");
  const int errors = create(folder_ / "errors");
  process_ = fork();
  if (process_ == 0) {
    setpgid(0, 0);
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    dup2(open("/dev/null", O_RDONLY | O_CLOEXEC), STDIN_FILENO);
    dup2(output, STDOUT_FILENO);
    dup2(options.errors_apart ? errors : output, STDERR_FILENO);
    if ((options.folder.empty() || chdir(options.folder.c_str()) == 0) && (!options.one_cpu || keep_to_one_cpu())) {
      execvpe(arguments.front(), arguments.data(), environment.data());
    }
    _exit(127);
  }
  close(output);
  close(errors);
  if (process_ < 0) fail("cannot start {}", words.front());
}

Command::~Command() {
  send(SIGKILL);
  has_ended(0);
  for (const int process : survivors()) kill(process, SIGKILL);
}

void Command::send(int signal) const {
  if (!ended_) kill(process_, signal);
}

bool Command::has_ended(int flags) {
  rusage usage{};
  if (int raw = 0; !ended_ && TEMP_FAILURE_RETRY(wait4(process_, &raw, flags, &usage)) == process_) {
    ended_ = true;
    outcome_ = {WIFEXITED(raw) ? WEXITSTATUS(raw) : -WTERMSIG(raw), output(), read_file(folder_ / "errors"),
                usage.ru_maxrss * kKiB};
  }
  return ended_;
}

bool Command::run_until(const std::function<bool()>& condition) {
  for (; !has_ended(WNOHANG); std::this_thread::sleep_for(std::chrono::microseconds(100))) {
    if (condition()) return true;
  }
  return false;
}

bool Command::await_output(std::string_view text) {
  for (;; std::this_thread::sleep_for(std::chrono::milliseconds(20))) {
    const bool ended = has_ended(WNOHANG);
    if (output().find(text) != std::string::npos) return true;
    if (ended) return false;
  }
}

Outcome Command::wait() {
  has_ended(0);
  return outcome_;
}

// Only they have inherited this TMPDIR.
std::vector<int> Command::survivors() const {
  const std::string mark = "TMPDIR=" + folder_.path().string();
  std::vector<int> found;
  for (const auto& entry : std::filesystem::directory_iterator("/proc")) {
    const std::string name = entry.path().filename();
    if (name.find_first_not_of("0123456789") != std::string::npos) continue;
    std::ifstream environment(entry.path() / "environ");
    for (std::string variable; std::getline(environment, variable, '\0');) {
      if (variable == mark) found.push_back(std::stoi(name));
    }
  }
  return found;
}

}  // namespace spillway::test

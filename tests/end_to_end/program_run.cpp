#include "tests/end_to_end/program_run.h"

#include <fcntl.h>
#include <sched.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include <iterator>
#include <sstream>

#include "runtime/base/error.h"

namespace spillway::test {
namespace {

std::vector<char*> pointers_to(Words& texts) {
  std::vector<char*> pointers;
  for (std::string& text : texts) pointers.push_back(text.data());
  pointers.push_back(nullptr);
  return pointers;
}

bool keep_to_one_cpu() {
  cpu_set_t cpus;
  CPU_ZERO(&cpus);
  CPU_SET(sched_getcpu(), &cpus);
  return sched_setaffinity(0, sizeof cpus, &cpus) == 0;
}

bool redirect(int descriptor, const char* name) {
  return dup2(open(name, O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0600), descriptor) >= 0;
}

}  // namespace

Words words(const std::string& text) {
  std::istringstream in(text);
  return {std::istream_iterator<std::string>(in), std::istream_iterator<std::string>()};
}

ProgramRun run_in(const ScratchFolder& folder, Words arguments, const ProgramSetting& setting) {
  arguments.insert(arguments.begin(), program_path().string());
  Words environment = setting.environment;  // The first of a name wins.
  environment.push_back("SPILLWAY_CACHE=" + (folder / "cache").string());
  environment.emplace_back("HF_HUB_OFFLINE=1");
  for (char** entry = environ; *entry != nullptr; ++entry) environment.emplace_back(*entry);
  const std::vector<char*> argv = pointers_to(arguments);
  const std::vector<char*> envp = pointers_to(environment);

  const pid_t child = fork();
  if (child == 0) {
    if (chdir(folder.path().c_str()) == 0 && redirect(STDOUT_FILENO, "stdout") && redirect(STDERR_FILENO, "stderr") &&
        (!setting.one_cpu || keep_to_one_cpu())) {
      execve(argv[0], argv.data(), envp.data());
    }
    _exit(127);
  }
  int status = 0;
  rusage usage{};
  if (child < 0 || wait4(child, &status, 0, &usage) != child) fail("cannot run {}", arguments[0]);
  return {WIFEXITED(status) ? WEXITSTATUS(status) : -WTERMSIG(status), read_file(folder / "stdout"),
          read_file(folder / "stderr"), usage.ru_maxrss * kKiB};
}

std::vector<Json> step_lines(const std::filesystem::path& metrics) {
  std::vector<Json> lines;
  std::istringstream in(read_file(metrics));
  for (std::string line; std::getline(in, line);) {
    const Json json = Json::parse(line, metrics.string());
    if (json["loss"].exists()) lines.push_back(json);
  }
  return lines;
}

}  // namespace spillway::test

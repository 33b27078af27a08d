#include "runtime/ranks/launch/mpirun.h"

#include <fcntl.h>
#include <signal.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cerrno>
#include <cstdlib>
#include <fstream>
#include <sstream>
#include <system_error>

#include "runtime/base/error.h"
#include "runtime/ranks/launch/link.h"

namespace spillway {
namespace {

namespace fs = std::filesystem;

// Debian gives Open MPI's a name of its own, since the plain one may be another MPI's.
std::string find_mpirun() {
  const char* path = std::getenv("PATH");
  for (const char* name : {"mpirun.openmpi", "mpirun"}) {
    std::istringstream folders(path != nullptr ? path : "/usr/local/bin:/usr/bin");
    for (std::string folder; std::getline(folders, folder, ':');) {
      const fs::path program = fs::path(folder) / name;
      if (access(program.c_str(), X_OK) == 0) return program;
    }
  }
  refuse("--nproc needs Open MPI's mpirun, which is not on the PATH; install the package openmpi-bin");
}

// What the user has set stands.
void set_defaults(const fs::path& folder) {
  const std::initializer_list<std::pair<const char*, const char*>> defaults = {
      {"OMPI_MCA_plm", "isolated"},  // No ssh, and no job scheduler.
      {"OMPI_MCA_pml", "ob1"},       // Looking for networks takes most of the start-up.
      {"OMPI_MCA_btl", "self,vader"},
      {"OMPI_MCA_oob_tcp_if_include", "lo"},
      {"OMPI_MCA_odls_base_sigkill_timeout", "0"},  // It ends the ranks only after one has failed.
      {"OMPI_MCA_orte_tmpdir_base", folder.c_str()},
      {"HWLOC_PLUGINS_PATH", ""},  // They would start OpenCL and look for displays.
  };
  for (const auto& [name, value] : defaults) setenv(name, value, 0);
}

}  // namespace

Mpirun::Mpirun() {
  constexpr size_t kLongestBase = 60;  // A socket's path is short.
  const char* base = std::getenv("TMPDIR");
  const bool usable = base != nullptr && base[0] == '/' && std::string_view(base).size() <= kLongestBase;
  std::string name = fmt::format("{}/spillway-XXXXXX", usable ? base : "/tmp");
  if (mkdtemp(name.data()) == nullptr) {
    refuse("cannot make the folder {}: {}; set TMPDIR to another", name, std::generic_category().message(errno));
  }
  folder_ = name;
}

Mpirun::~Mpirun() {
  if (process_ > 0 && !status_) {
    kill(process_, SIGKILL);
    waitpid(process_, nullptr, 0);
  }
  std::error_code ignored;
  fs::remove_all(folder_, ignored);
}

void Mpirun::start(int ranks, const std::vector<std::string>& command) {
  std::vector<std::string> words = {find_mpirun(), "--allow-run-as-root", "--oversubscribe", "--bind-to", "none"};
  words.insert(words.end(), {"--stdin", "none", "-n", std::to_string(ranks)});
  for (const std::string& word : command) {
    if (word == ":") refuse("mpirun would take the argument ':' for its own; join it to its flag, as in --flag=:");
    words.push_back(word);
  }
  std::vector<char*> arguments;
  arguments.reserve(words.size() + 1);
  for (std::string& word : words) arguments.push_back(word.data());
  arguments.push_back(nullptr);
  set_defaults(folder_);
  setenv(kSupervisorVariable, supervisor_address().c_str(), 1);
  const fs::path log = folder_ / "output";
  const pid_t parent = getpid();

  process_ = fork();
  if (process_ < 0) fail("cannot start mpirun: {}", std::generic_category().message(errno));
  if (process_ > 0) return;
  setpgid(0, 0);  // Out of reach of Ctrl-C, at which it would kill the ranks.
  signal(SIGINT, SIG_DFL);
  prctl(PR_SET_PDEATHSIG, SIGINT);
  // A service manager sends SIGTERM to every process, and mpirun must not kill the ranks while they save.
  sigset_t blocked;
  sigemptyset(&blocked);
  sigaddset(&blocked, SIGTERM);
  sigprocmask(SIG_SETMASK, &blocked, nullptr);
  const int output = open(log.c_str(), O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0600);
  dup2(output, STDOUT_FILENO);
  dup2(output, STDERR_FILENO);
  if (getppid() == parent) execv(arguments.front(), arguments.data());
  std::_Exit(127);
}

void Mpirun::send_signal(int signal) const {
  if (process_ > 0 && !status_) kill(process_, signal);
}

std::optional<int> Mpirun::status() {
  if (int raw = 0; !status_ && waitpid(process_, &raw, WNOHANG) == process_) {
    status_ = WIFEXITED(raw) ? WEXITSTATUS(raw) : 128 + WTERMSIG(raw);
  }
  return status_;
}

std::string Mpirun::output() const {
  std::ostringstream text;
  text << std::ifstream(folder_ / "output").rdbuf();
  return text.str();
}

}  // namespace spillway

#include "optim/data/python.h"

#include <fmt/format.h>
#include <signal.h>
#include <spawn.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstdlib>
#include <cstring>
#include <mutex>

#include "runtime/base/printable.h"

namespace spillway::data {
namespace {

// Reads the embedded modules from the socket. The working folder comes off the import path first, so that no file
// which lies there (a model's, say) is ever run.
constexpr const char* kBootstrap = R"(# spillway tokenizer
import sys
sys.path[:] = filter(None, sys.path)
requests = open(0, "rb")
exec(requests.read(int(requests.readline())))
)";

struct PreferredPython {
  std::mutex mutex;
  std::filesystem::path interpreter;
};

PreferredPython& preferred() {
  static PreferredPython instance;
  return instance;
}

std::filesystem::path program_folder() {
  std::error_code ignored;
  return std::filesystem::read_symlink("/proc/self/exe", ignored).parent_path();
}

// loader.py as the bootstrap reads it, then the other modules as loader.py reads them.
std::string sources() {
  std::string loader;
  std::string others;
  for (const PythonModule& module : python_modules()) {
    if (module.name == "loader") {
      loader = fmt::format("{}\n{}", module.source.size(), module.source);
    } else {
      others += fmt::format("{} {}\n{}", module.name, module.source.size(), module.source);
    }
  }
  return loader + others + "\n";
}

// Returns 0 or an errno.
int spawn(pid_t& process, std::vector<std::string> words, const File& input, const File& output) {
  std::vector<char*> arguments;
  for (std::string& word : words) arguments.push_back(word.data());
  arguments.push_back(nullptr);
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_adddup2(&actions, input.descriptor(), STDIN_FILENO);
  posix_spawn_file_actions_adddup2(&actions, output.descriptor(), STDOUT_FILENO);
  posix_spawn_file_actions_adddup2(&actions, output.descriptor(), STDERR_FILENO);
  const int error = posix_spawnp(&process, arguments[0], &actions, nullptr, arguments.data(), environ);
  posix_spawn_file_actions_destroy(&actions);
  return error;
}

int wait_for(pid_t process) {
  int status = 0;
  while (waitpid(process, &status, 0) < 0 && errno == EINTR) continue;
  return status;
}

}  // namespace

void prefer_python(const std::filesystem::path& interpreter) {
  const std::lock_guard lock(preferred().mutex);
  preferred().interpreter = interpreter;
}

std::filesystem::path find_python(const std::filesystem::path& program_folder) {
  if (const char* chosen = std::getenv("SPILLWAY_PYTHON"); chosen != nullptr && *chosen != '\0') return chosen;
  if (const std::lock_guard lock(preferred().mutex); !preferred().interpreter.empty()) return preferred().interpreter;
  for (const auto& candidate : {program_folder.parent_path() / "venv/bin/python", program_folder / "python3"}) {
    if (candidate.is_absolute() && access(candidate.c_str(), X_OK) == 0) return candidate;
  }
  return "python3";
}

std::string describe_python() {
  Python python({}, nullptr);
  python.send("versions", {});
  return python.receive();
}

Python::Python(const DataOptions& options, Notify notify)
    : notify_(std::move(notify)), interpreter_(find_python(program_folder())), output_(File::in_memory()) {
  // A socket and not a pipe, because writing to one whose reader died need not raise SIGPIPE.
  int ends[2];
  if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends) != 0) fail("cannot make a socket: {}", last_error());
  socket_.emplace(ends[0], interpreter_);
  const File theirs(ends[1], interpreter_);
  errno = spawn(process_,
                {interpreter_, "-c", kBootstrap, options.model_folder, options.chat_template, options.template_date},
                theirs, output_);
  if (errno != 0) {
    refuse(
        "cannot start {}: {}. Tokenizing, downloading and all files but JSON in UTF-8 need Python 3.10 or later; "
        "install it, or set "
        "SPILLWAY_PYTHON to one that has transformers",
        interpreter_, last_error());
  }
}

Python::~Python() {
  if (process_ == 0) return;
  kill(process_, SIGKILL);
  wait_for(process_);
}

void Python::send(std::string_view request, std::initializer_list<std::string_view> fields) {
  if (!std::exchange(has_sources_, true)) write(sources());
  const std::string payload = fmt::format("{}", fmt::join(fields, std::string_view("\0", 1)));
  write(fmt::format("{} {}\n", request, payload.size()));
  write(payload);
}

std::string Python::receive() {
  while (true) {
    const std::string header = read(1 + sizeof(uint32_t));
    uint32_t bytes = 0;
    std::memcpy(&bytes, header.data() + 1, sizeof bytes);
    std::string payload = read(bytes);
    if (header[0] == 'A') return payload;
    if (header[0] != 'N') refuse("{}", printable(payload, 2000));
    if (notify_) notify_(printable(payload, 2000));
  }
}

void Python::write(std::string_view bytes) {
  while (!bytes.empty()) {
    const ssize_t sent = ::send(socket_->descriptor(), bytes.data(), bytes.size(), MSG_NOSIGNAL);
    if (sent < 0 && errno == EINTR) continue;
    if (sent < 0) return;  // The process is gone, and receive() will say why.
    bytes.remove_prefix(sent);
  }
}

std::string Python::read(size_t bytes) {
  std::string content(bytes, '\0');
  for (size_t done = 0; done < bytes;) {
    const ssize_t got = recv(socket_->descriptor(), content.data() + done, bytes - done, 0);
    if (got < 0 && errno == EINTR) continue;
    if (got <= 0) report_exit();
    done += got;
  }
  return content;
}

void Python::report_exit() {
  socket_.reset();
  const int status = wait_for(std::exchange(process_, 0));
  constexpr int64_t kTailBytes = 1000;
  const std::string tail = output_.read_up_to(std::max<int64_t>(0, output_.size() - kTailBytes), kTailBytes);
  refuse("{} ended with {} {} before it answered; it must be Python 3.10 or later (SPILLWAY_PYTHON chooses it){}{}",
         interpreter_, WIFSIGNALED(status) ? "signal" : "status",
         WIFSIGNALED(status) ? WTERMSIG(status) : WEXITSTATUS(status),
         tail.empty() ? "" : ". It printed: ", printable(tail));
}

}  // namespace spillway::data

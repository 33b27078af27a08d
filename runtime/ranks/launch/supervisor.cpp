#include "runtime/ranks/launch/supervisor.h"

#include <signal.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <fstream>
#include <set>

#include "runtime/base/error.h"
#include "runtime/base/stopwatch.h"
#include "runtime/host/stop_signal.h"
#include "runtime/ranks/launch/rank_process.h"
#include "runtime/ranks/wire/wire.h"

namespace spillway {
namespace {

namespace fs = std::filesystem;

constexpr double kGraceSeconds = 1;  // After one rank has failed, for the others to give their reasons.

// Libraries start threads as they load, and those have no signal blocked. They hand theirs to the main thread.
sigset_t take_signals() {
  sigset_t signals;
  sigemptyset(&signals);
  struct sigaction action {};
  action.sa_handler = [](int number) { tgkill(getpid(), getpid(), number); };
  action.sa_flags = SA_RESTART;
  std::vector numbers = {SIGTERM, SIGINT, SIGTSTP, SIGCHLD};
  if (!ignores_hangup()) numbers.push_back(SIGHUP);
  for (const int number : numbers) sigaddset(&signals, number);
  pthread_sigmask(SIG_BLOCK, &signals, nullptr);
  for (const int number : numbers) sigaction(number, &action, nullptr);
  return signals;
}

// Only its owner can enter it, which is what keeps others from the ranks' sockets.
class JobFolder {
 public:
  JobFolder() {
    constexpr size_t kLongestBase = 60;  // A socket's path is short.
    const char* base = std::getenv("TMPDIR");
    const bool usable = base != nullptr && base[0] == '/' && std::string_view(base).size() <= kLongestBase;
    std::string name = fmt::format("{}/spillway-XXXXXX", usable ? base : "/tmp");
    if (mkdtemp(name.data()) == nullptr) {
      refuse("cannot make the folder {}: {}; set TMPDIR to another", name, std::generic_category().message(errno));
    }
    path_ = name;
  }
  ~JobFolder() {
    std::error_code ignored;
    fs::remove_all(path_, ignored);
  }
  JobFolder(const JobFolder&) = delete;
  JobFolder& operator=(const JobFolder&) = delete;

  const fs::path& path() const { return path_; }

 private:
  fs::path path_;
};

struct Failure {
  int rank = 0;
  int status = 0;
  std::string reason;
};

fs::path failure_file(const fs::path& job_folder, int rank) { return job_folder / fmt::format("failure-{}", rank); }

class Supervisor {
 public:
  Supervisor(int ranks, const std::vector<std::string>& command) {
    for (int rank = 0; rank < ranks; ++rank) {
      ranks_.emplace_back(Launcher{.size = ranks, .rank = rank, .job_folder = folder_.path()}, command);
    }
  }

  int run() {
    std::optional<Stopwatch> over;
    while (reap()) {
      if (first_gone_ && !over) over.emplace();
      if (over && over->seconds() > kGraceSeconds) signal_ranks(SIGKILL);
      const timespec tick{.tv_nsec = 250'000'000};
      pass_on(sigtimedwait(&signals_, nullptr, &tick));
    }
    return first_gone_ ? explain(first_gone_->rank, first_gone_->status) : 0;
  }

 private:
  // Whether any is still running.
  bool reap() {
    bool running = false;
    for (int rank = 0; rank < std::ssize(ranks_); ++rank) {
      const std::optional<int> status = ranks_[rank].status();
      running |= !status;
      if (!status || first_gone_) continue;
      if (*status != 0 || fs::exists(socket_of(folder_.path(), rank))) first_gone_ = Failure{rank, *status};
    }
    return running;
  }

  void signal_ranks(int signal) const {
    for (const RankProcess& rank : ranks_) rank.send_signal(signal);
  }

  void pass_on(int signal) const {
    if (signal == SIGTSTP) {
      signal_ranks(SIGSTOP);
      raise(SIGSTOP);
      signal_ranks(SIGCONT);
    } else if (signal > 0 && signal != SIGCHLD) {
      signal_ranks(signal);
    }
  }

  // That of the rank which went first comes first.
  std::vector<Failure> read_failures(int first) const {
    std::vector<Failure> failures;
    for (int rank = 0; rank < std::ssize(ranks_); ++rank) {
      std::ifstream file(failure_file(folder_.path(), rank));
      Failure failure{rank};
      if (!(file >> failure.status) || !std::getline(file.ignore(), failure.reason, '\0')) continue;
      failures.insert(rank == first ? failures.begin() : failures.end(), failure);
    }
    return failures;
  }

  // Each reason once, and with its rank only if it is that rank's own failure.
  static void print(const std::vector<Failure>& failures) {
    std::set<std::string> printed;
    for (const Failure& failure : failures) {
      if (!printed.insert(failure.reason).second) continue;
      const bool is_own = failure.status != 2 && std::ranges::count(failures, failure.reason, &Failure::reason) == 1;
      const std::string prefix = is_own ? fmt::format("rank {}: ", failure.rank) : "";
      std::fprintf(stderr, "spillway: %s%s\n", prefix.c_str(), failure.reason.c_str());
    }
  }

  int explain(int rank, int status) const {
    const std::vector<Failure> failures = read_failures(rank);
    print(failures);
    if (status < 0) {
      std::fprintf(stderr, "spillway: rank %d was killed by signal %d (%s)%s\n", rank, -status, strsignal(-status),
                   -status == SIGKILL ? ", as happens when memory runs out" : "");
      return 1;
    }
    if (failures.empty()) std::fprintf(stderr, "spillway: rank %d ended the job\n", rank);
    return failures.empty() ? 1 : failures.front().status;
  }

  sigset_t signals_ = take_signals();
  JobFolder folder_;
  std::deque<RankProcess> ranks_;
  std::optional<Failure> first_gone_;
};

}  // namespace

int supervise(int ranks, const std::vector<std::string>& command) { return Supervisor(ranks, command).run(); }

bool tell_supervisor(const Launcher& launcher, int status, const std::string& reason) {
  std::ofstream file(failure_file(launcher.job_folder, launcher.rank));
  return static_cast<bool>(file << status << ' ' << reason << std::flush);
}

}  // namespace spillway

#include "runtime/ranks/launch/supervisor.h"

#include <signal.h>
#include <sys/epoll.h>
#include <sys/signalfd.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <cstring>
#include <map>
#include <set>

#include "runtime/base/error.h"
#include "runtime/base/stopwatch.h"
#include "runtime/host/stop_signal.h"
#include "runtime/ranks/launch/link.h"
#include "runtime/ranks/launch/mpirun.h"

namespace spillway {
namespace {

constexpr double kMpirunSeconds = 10;  // What mpirun gets to end a job that is over.
constexpr double kDyingSeconds = 15;   // A killed rank takes a while to give back much pinned memory.

// Libraries start threads as they load, and those have no signal blocked. They hand theirs to the main thread.
int take_signals() {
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
  return signalfd(-1, &signals, SFD_CLOEXEC);
}

class Supervisor {
 public:
  explicit Supervisor(int ranks) : ranks_(ranks) {
    watch(signals_);
    watch(listener_);
  }

  int run(const std::vector<std::string>& command) {
    mpirun_.start(ranks_, command);
    while (!mpirun_.status()) {
      serve(1000);
      if (over_ && over_->seconds() > kMpirunSeconds) mpirun_.send_signal(SIGKILL);
    }
    signal_ranks(SIGKILL);
    while (serve(0)) {
    }
    for (const Stopwatch dying; !peers_.empty() && dying.seconds() < kDyingSeconds;) serve(1000);
    return conclude(mpirun_.status().value_or(1));
  }

 private:
  struct Peer {
    Link link;
    int rank = 0;
    int process = 0;
  };

  void watch(const Link& link) const {
    epoll_event event{.events = EPOLLIN, .data = {.fd = link.descriptor()}};
    if (epoll_ctl(events_.descriptor(), EPOLL_CTL_ADD, link.descriptor(), &event) != 0) {
      fail("cannot watch the ranks: {}", std::strerror(errno));
    }
  }

  // epoll gives events in the order in which they came, so the rank that died is seen before those killed for it.
  bool serve(int milliseconds) {
    epoll_event event{};
    if (epoll_wait(events_.descriptor(), &event, 1, milliseconds) != 1) return false;
    if (event.data.fd == signals_.descriptor()) {
      signalfd_siginfo signal{};
      if (read(event.data.fd, &signal, sizeof(signal)) > 0) pass_on(static_cast<int>(signal.ssi_signo));
    } else if (event.data.fd == listener_.descriptor()) {
      Link link = listener_.accept();
      watch(link);
      const int key = link.descriptor();
      peers_.emplace(key, Peer{std::move(link)});
    } else {
      hear(peers_.at(event.data.fd));
    }
    return true;
  }

  void hear(Peer& peer) {
    const std::optional<RankReport> report = peer.link.receive();
    if (!report) {
      if (peer.process > 0 && !first_gone_) first_gone_ = peer.rank;
      if (peer.process > 0 && ++gone_ == ranks_ && !over_) over_.emplace();
      peers_.erase(peer.link.descriptor());
    } else if (report->process > 0) {
      peer.rank = report->rank;
      peer.process = report->process;
      ++started_;
      peer.link.send_output();
    } else {
      failures_.push_back(*report);
      if (!over_) over_.emplace();
    }
  }

  void signal_ranks(int signal) const {
    for (const auto& [key, peer] : peers_) {
      if (peer.process > 0) kill(peer.process, signal);
    }
  }

  void pass_on(int signal) {
    if (signal == SIGCHLD) return;
    if (signal == SIGTSTP) {
      signal_ranks(SIGSTOP);
      raise(SIGSTOP);
      signal_ranks(SIGCONT);
    } else if (started_ >= ranks_) {
      signal_ranks(signal);
    } else {  // There is nothing to save yet.
      mpirun_.send_signal(SIGINT);
      if (!over_) over_.emplace();
    }
  }

  // Each reason once, and with its rank only if it is that rank's own failure.
  void print_failures() const {
    std::set<std::string> printed;
    for (const RankReport& failure : failures_) {
      if (!printed.insert(failure.reason).second) continue;
      const bool is_own =
          failure.status != 2 && std::ranges::count(failures_, failure.reason, &RankReport::reason) == 1;
      const std::string prefix = is_own ? fmt::format("rank {}: ", failure.rank) : "";
      std::fprintf(stderr, "spillway: %s%s\n", prefix.c_str(), failure.reason.c_str());
    }
  }

  int conclude(int status) const {
    print_failures();
    if (!failures_.empty()) return failures_.front().status;
    if (status == 0 || (status == 2 && started_ > 0)) return status;
    if (!first_gone_ || started_ < ranks_) {
      std::fprintf(stderr, "%sspillway: the job ended before all %d ranks had started\n", mpirun_.output().c_str(),
                   ranks_);
    } else if (status > 128) {
      std::fprintf(stderr, "spillway: rank %d was killed by signal %d (%s)%s\n", *first_gone_, status - 128,
                   strsignal(status - 128), status - 128 == SIGKILL ? ", as happens when memory runs out" : "");
    } else {
      std::fprintf(stderr, "spillway: rank %d ended the job\n", *first_gone_);
    }
    return 1;
  }

  int ranks_;
  Link signals_{take_signals()};
  Link events_{epoll_create1(EPOLL_CLOEXEC)};
  Mpirun mpirun_;
  Link listener_ = Link::listen(mpirun_.supervisor_address());
  std::map<int, Peer> peers_;
  int started_ = 0;
  int gone_ = 0;
  std::optional<int> first_gone_;
  std::vector<RankReport> failures_;
  std::optional<Stopwatch> over_;
};

}  // namespace

int supervise(int ranks, const std::vector<std::string>& command) { return Supervisor(ranks).run(command); }

}  // namespace spillway

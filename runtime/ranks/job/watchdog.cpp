#include "runtime/ranks/job/watchdog.h"

#include <fmt/format.h>

#include <algorithm>

namespace spillway {
namespace {

constexpr double kPulseSeconds = 1;
constexpr double kRollCallSeconds = 3;
// A rank that fails gets this long to give its own message and exit status, which are better than the watchdog's.
constexpr double kOwnFailureSeconds = 5;
constexpr double kPeerFailureSeconds = 15;
constexpr double kInFlightSeconds = 10;  // What a rank sent before it finished has arrived by then.

}  // namespace

std::string name_ranks(std::span<const int> ranks) {
  return fmt::format("rank{} {}", ranks.size() == 1 ? "" : "s", fmt::join(ranks, ", "));
}

Watchdog::Wait::Wait(Watchdog& watchdog, const char* action, std::vector<int> peers) : watchdog_(watchdog) {
  const std::lock_guard lock(watchdog.mutex_);
  waiter_ = watchdog.waiters_.insert(watchdog.waiters_.end(), {action, std::move(peers), watchdog.now_});
}

Watchdog::Wait::~Wait() {
  const std::lock_guard lock(watchdog_.mutex_);
  watchdog_.waiters_.erase(waiter_);
}

void Watchdog::Wait::arrived(int peer) {
  const std::lock_guard lock(watchdog_.mutex_);
  if (const auto found = std::ranges::find(waiter_->peers, peer); found != waiter_->peers.end()) {
    waiter_->peers.erase(found);
  }
}

Watchdog::Watchdog(int rank, int size, WatchdogLimits limits, Send send)
    : rank_(rank), limits_(limits), send_(std::move(send)), peers_(size) {}

void Watchdog::hear(int peer, Note note) {
  const std::lock_guard lock(mutex_);
  if (note == Note::kAlive) {
    pulse_heard_at_ = now_;
  } else if (note == Note::kRollCall) {
    send_(peer, waiters_.empty() ? Note::kBusy : Note::kWaiting);
  } else if (note == Note::kWaiting || note == Note::kBusy) {
    peers_[peer].answer = note;
  } else {
    if (!peers_[peer].farewell) peers_[peer].left_at = now_;
    peers_[peer].farewell = note;
  }
}

std::optional<std::string> Watchdog::advance(double seconds) {
  const std::lock_guard lock(mutex_);
  now_ += seconds;
  if (auto reason = check_failures()) return reason;
  if (auto reason = check_pulse()) return reason;
  return check_waits();
}

void Watchdog::report_failure(const std::string& reason) {
  const std::lock_guard lock(mutex_);
  if (failed_at_) return;
  failed_at_ = now_;
  failure_ = reason;
}

void Watchdog::leave(Note how) {
  const std::lock_guard lock(mutex_);
  peers_[rank_].farewell = how;
  tell_all(how);
  if (how != Note::kFinished) return;
  std::vector<int> others;
  for (int peer = 0; peer < std::ssize(peers_); ++peer) {
    if (!has_left(peer)) others.push_back(peer);
  }
  waiters_.push_back({"the end of the job", std::move(others), now_});
}

bool Watchdog::all_have_left() const {
  const std::lock_guard lock(mutex_);
  for (int peer = 0; peer < std::ssize(peers_); ++peer) {
    if (!has_left(peer)) return false;
  }
  return true;
}

bool Watchdog::has_left(int peer) const {
  return peers_[peer].farewell == Note::kFinished || peers_[peer].farewell == Note::kFailed;
}

void Watchdog::tell_all(Note note) {
  for (int peer = 0; peer < std::ssize(peers_); ++peer) {
    if (peer != rank_) send_(peer, note);
  }
}

std::optional<std::string> Watchdog::check_failures() {
  const std::optional<Note> own = peers_[rank_].farewell;
  if (own && own != Note::kFinished) return std::nullopt;
  if (failed_at_ && now_ - *failed_at_ > kOwnFailureSeconds) return fmt::format("rank {} failed: {}", rank_, failure_);
  for (int peer = 0; peer < std::ssize(peers_); ++peer) {
    const Peer& state = peers_[peer];
    if (state.farewell && state.farewell != Note::kFinished && now_ - state.left_at > kPeerFailureSeconds) {
      return fmt::format("rank {} failed", peer);
    }
  }
  return std::nullopt;
}

std::optional<std::string> Watchdog::check_pulse() {
  const int size = static_cast<int>(peers_.size());
  if (now_ - pulse_sent_at_ >= kPulseSeconds && !peers_[rank_].farewell) {
    send_((rank_ + 1) % size, Note::kAlive);
    pulse_sent_at_ = now_;
  }
  const int previous = (rank_ + size - 1) % size;
  if (peers_[previous].farewell || now_ - pulse_heard_at_ <= limits_.silence_seconds + kPulseSeconds) {
    return std::nullopt;
  }
  return fmt::format("rank {} has died or is frozen: nothing was heard of it for {:g} s", previous,
                     limits_.silence_seconds);
}

std::optional<std::string> Watchdog::check_waits() {
  for (const Waiter& waiter : waiters_) {
    for (const int peer : waiter.peers) {
      if (!peers_[rank_].farewell && peers_[peer].farewell == Note::kFinished &&
          now_ - std::max(waiter.since, peers_[peer].left_at) > kInFlightSeconds) {
        return fmt::format("rank {} has finished, but rank {} waits for it in {}", peer, rank_, waiter.action);
      }
    }
  }
  if (waiters_.empty() || now_ - waiters_.front().since <= limits_.timeout_seconds) {
    roll_called_at_.reset();
    return std::nullopt;
  }
  // The peer that we wait for may itself be waiting, so everyone is asked.
  if (!roll_called_at_) {
    roll_called_at_ = now_;
    for (Peer& peer : peers_) peer.answer.reset();
    peers_[rank_].answer = Note::kWaiting;
    tell_all(Note::kRollCall);
  }
  const bool all_answered = std::ranges::all_of(peers_, [](const Peer& peer) { return peer.answer.has_value(); });
  if (!all_answered && now_ - *roll_called_at_ < kRollCallSeconds) return std::nullopt;
  return blame(waiters_.front());
}

std::string Watchdog::blame(const Waiter& waiter) const {
  std::vector<int> silent;
  std::vector<int> busy;
  std::vector<int> awaited;
  std::vector<int> busy_and_awaited;
  for (int peer = 0; peer < std::ssize(peers_); ++peer) {
    const bool is_awaited = peer != rank_ && !has_left(peer) && std::ranges::count(waiter.peers, peer) > 0;
    if (is_awaited) awaited.push_back(peer);
    if (!peers_[peer].answer) silent.push_back(peer);
    if (peers_[peer].answer != Note::kBusy) continue;
    busy.push_back(peer);
    if (is_awaited) busy_and_awaited.push_back(peer);
  }
  const std::string wait =
      fmt::format("rank {} waited in {} for the timeout of {:g} s", rank_, waiter.action, limits_.timeout_seconds);
  if (!silent.empty()) return fmt::format("{} stalled and cannot be reached: {}", name_ranks(silent), wait);
  if (!busy.empty()) {
    return fmt::format("{} stalled: {}", name_ranks(busy_and_awaited.empty() ? busy : busy_and_awaited), wait);
  }
  return fmt::format("{} did not arrive: {}. Every rank is waiting, so their calls differ or a link is down",
                     name_ranks(awaited), wait);
}

}  // namespace spillway

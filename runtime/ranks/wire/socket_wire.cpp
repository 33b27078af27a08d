#include <chrono>
#include <compare>
#include <deque>
#include <list>
#include <map>
#include <thread>

#include "runtime/base/error.h"
#include "runtime/ranks/wire/socket.h"
#include "runtime/ranks/wire/wire.h"

namespace spillway {
namespace {

constexpr int kNoteChannel = -1;

template <class T>
std::span<std::byte> bytes_of(T& value) {
  return std::as_writable_bytes(std::span(&value, 1));
}

// Each direction of each channel between two ranks has a socket of its own. So a message that nobody has asked for yet
// holds up no other, and is never copied aside. The sender connects, and first says which lane this is.
class SocketWire final : public Wire {
 public:
  explicit SocketWire(const Launcher& launcher)
      : launcher_(launcher), listener_(Socket::listen(path_of(launcher.rank))) {}

  void join() override {
    for (int peer = 0; peer < launcher_.size; ++peer) {
      while (peer != launcher_.rank && socket_for({peer, kNoteChannel, false}) == nullptr) {
        std::this_thread::sleep_for(std::chrono::milliseconds(5));
      }
    }
  }

  std::string name_the_absent() override {
    std::vector<int> absent;
    for (int peer = 0; peer < launcher_.size; ++peer) {
      if (std::error_code ignored; !std::filesystem::exists(path_of(peer), ignored)) absent.push_back(peer);
    }
    return absent.empty() ? "a rank" : name_ranks(absent);
  }

  void start(Transfer transfer) override {
    const Lane lane{transfer.message.peer, transfer.channel, transfer.is_receive};
    const int64_t length = transfer.message.bytes;
    queues_[lane].push_back({std::move(transfer), length});
  }

  bool is_idle() const override { return queues_.empty(); }

  bool advance() override {
    bool moved = false;
    for (auto& [lane, queue] : queues_) {
      const Socket* socket = socket_for(lane);
      while (socket != nullptr && !queue.empty() && queue.front().advance(*socket)) {
        moved = true;
        if (!queue.front().is_done()) continue;
        queue.front().transfer.done();
        queue.pop_front();
      }
    }
    std::erase_if(queues_, [](const auto& entry) { return entry.second.empty(); });
    return moved;
  }

  void send_note(int peer, Note note) override {
    if (const Socket* socket = socket_for({peer, kNoteChannel, false})) socket->send(bytes_of(note));
  }

  std::optional<HeardNote> hear_note() override {
    accept_callers();
    for (const auto& [lane, socket] : sockets_) {
      Note note{};
      if (lane.channel == kNoteChannel && lane.is_incoming && socket.receive(bytes_of(note)) > 0) {
        return HeardNote{lane.peer, note};
      }
    }
    return {};
  }

  void leave() override {
    std::error_code ignored;
    std::filesystem::remove(path_of(launcher_.rank), ignored);
  }

  void abort() override {}

 private:
  struct Lane {
    int peer;
    int channel;
    bool is_incoming;

    auto operator<=>(const Lane&) const = default;
  };

  struct Greeting {
    int rank;
    int channel;
  };

  // A message travels as its length and then its bytes.
  struct Progress {
    static constexpr int64_t kHead = sizeof(int64_t);

    Transfer transfer;
    int64_t length;
    int64_t moved = 0;

    bool is_done() const { return moved == kHead + transfer.message.bytes; }

    bool advance(const Socket& socket) {
      const std::span<std::byte> body(transfer.message.data, transfer.message.bytes);
      const std::span<std::byte> rest = moved < kHead ? bytes_of(length).subspan(moved) : body.subspan(moved - kHead);
      const int64_t now = transfer.is_receive ? socket.receive(rest) : socket.send(rest);
      moved += now;
      if (moved == kHead) require_length(transfer, length, transfer.message.bytes);
      return now > 0;
    }
  };

  std::filesystem::path path_of(int rank) const { return socket_of(launcher_.job_folder, rank); }

  // Null until the lane is connected.
  const Socket* socket_for(const Lane& lane) {
    if (!sockets_.contains(lane)) lane.is_incoming ? accept_callers() : call(lane);
    const auto found = sockets_.find(lane);
    return found != sockets_.end() ? &found->second : nullptr;
  }

  void call(const Lane& lane) {
    Greeting greeting{launcher_.rank, lane.channel};
    std::optional<Socket> socket = Socket::connect(path_of(lane.peer));
    if (socket && socket->send(bytes_of(greeting)) > 0) sockets_.emplace(lane, std::move(*socket));
  }

  // A greeting is one small write, so it comes whole or not yet.
  void accept_callers() {
    while (std::optional<Socket> socket = listener_.accept()) callers_.push_back(std::move(*socket));
    std::erase_if(callers_, [&](Socket& caller) {
      Greeting greeting{};
      if (caller.receive(bytes_of(greeting)) == 0) return false;
      sockets_.emplace(Lane{greeting.rank, greeting.channel, true}, std::move(caller));
      return true;
    });
  }

  Launcher launcher_;
  Socket listener_;
  std::list<Socket> callers_;  // Those that have not greeted yet.
  std::map<Lane, Socket> sockets_;
  std::map<Lane, std::deque<Progress>> queues_;
};

}  // namespace

std::filesystem::path socket_of(const std::filesystem::path& job_folder, int rank) {
  return job_folder / fmt::format("rank-{}", rank);
}

std::unique_ptr<Wire> make_socket_wire(const Launcher& launcher) { return std::make_unique<SocketWire>(launcher); }

}  // namespace spillway

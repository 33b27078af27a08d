#include <algorithm>
#include <array>
#include <atomic>
#include <cstring>

#include "runtime/base/units.h"
#include "runtime/ranks/job/group.h"
#include "runtime/ranks/job/transport.h"

namespace spillway {
namespace {

constexpr int64_t kScratchBytes = 4 * kMiB;

// Adds in the order given, in fp32, and rounds once. `to` may be one of the addends.
void sum(std::span<const std::byte* const> addends, std::byte* to, DType type, int64_t count) {
  constexpr int64_t kBlock = 1024;
  std::array<float, kBlock> total{};
  std::array<float, kBlock> next{};
  for (int64_t begin = 0; begin < count; begin += kBlock) {
    const int64_t length = std::min(kBlock, count - begin);
    const int64_t offset = begin * size_of(type);
    convert(addends.front() + offset, type, total.data(), DType::kFp32, length);
    for (const std::byte* addend : addends.subspan(1)) {
      convert(addend + offset, type, next.data(), DType::kFp32, length);
      for (int64_t i = 0; i < kBlock; ++i) total[i] += next[i];
    }
    convert(total.data(), DType::kFp32, to + offset, type, length);
  }
}

// A whole cut into one run a rank. Their lengths differ by one element at most.
struct Runs {
  int64_t elements;
  int64_t element_bytes;
  int ranks;

  int64_t offset(int rank) const {
    return (elements / ranks * rank + std::min<int64_t>(rank, elements % ranks)) * element_bytes;
  }
  int64_t bytes(int rank) const { return offset(rank + 1) - offset(rank); }
};

std::vector<Message> with_peer(std::span<const Message> messages, int peer) {
  std::vector<Message> found;
  for (const Message& message : messages) {
    if (message.peer == peer && message.bytes > 0) found.push_back(message);
  }
  return found;
}

// Each rank sends every run straight to its owner. That is as many bytes as a ring sends, but a ring would round each
// partial sum, and add in another order for each run.
class HostCommunicator final : public Communicator {
 public:
  HostCommunicator(Transport& transport, Group group) : transport_(transport), group_(std::move(group)) {}

  int size() const override { return group_.size(); }
  int rank() const override { return group_.rank; }
  int64_t bytes_sent() const override { return bytes_sent_; }
  void report_failure(const std::string& reason) override { transport_.watchdog().report_failure(reason); }

  void all_reduce(const std::byte* from, std::byte* to, DType type, int64_t count, void* cuda_stream) override {
    require_host(cuda_stream);
    const Runs runs{count, size_of(type), size()};
    reduce("an all-reduce", from, to + runs.offset(rank()), type, runs);
    share("an all-reduce", to, runs);
  }

  void reduce_scatter(const std::byte* from, std::byte* to, DType type, int64_t count, void* cuda_stream) override {
    require_host(cuda_stream);
    reduce("a reduce-scatter", from, to, type, {count * size(), size_of(type), size()});
  }

  void all_gather(const std::byte* from, std::byte* to, int64_t bytes, void* cuda_stream) override {
    require_host(cuda_stream);
    if (bytes > 0) std::memmove(to + rank() * bytes, from, bytes);
    share("an all-gather", to, {bytes * size(), 1, size()});
  }

  void exchange(std::span<const Message> sends, std::span<const Message> receives, void* cuda_stream) override {
    require_host(cuda_stream);
    check_messages(group_, sends, receives);
    const std::vector<Message> from = with_peer(sends, rank());
    const std::vector<Message> to = with_peer(receives, rank());
    for (size_t i = 0; i < from.size(); ++i) std::memmove(to[i].data, from[i].data, from[i].bytes);
    for (const Message& message : sends) add(sends_, message);
    for (const Message& message : receives) add(receives_, message);
    flush("an exchange");
  }

 private:
  static void require_host(void* cuda_stream) {
    if (cuda_stream != nullptr) fail("a group that was connected for the host cannot work on a CUDA stream");
  }

  void add(std::vector<Message>& list, const Message& message) const {
    if (message.peer != rank()) list.push_back({group_.members[message.peer], message.data, message.bytes});
  }

  void flush(const char* action) {
    transport_.exchange(action, group_.channel, sends_, receives_);
    for (const Message& message : sends_) bytes_sent_ += message.bytes;
    sends_.clear();
    receives_.clear();
  }

  // `to` gets the sum of this rank's run, a piece at a time.
  void reduce(const char* action, const std::byte* from, std::byte* to, DType type, const Runs& runs) {
    const int64_t piece = kScratchBytes / size() / 4 * 4;
    std::vector<const std::byte*> addends(size());
    for (int64_t done = 0; done < runs.bytes(0); done += piece) {
      const auto bytes_for = [&](int owner) { return std::clamp<int64_t>(runs.bytes(owner) - done, 0, piece); };
      for (int peer = 0; peer < size(); ++peer) {
        const std::byte* part = from + runs.offset(peer) + done;
        std::byte* slot = scratch_->data() + peer * piece;
        add(sends_, {peer, const_cast<std::byte*>(part), bytes_for(peer)});
        add(receives_, {peer, slot, bytes_for(rank())});
        addends[peer] = peer == rank() ? part : slot;
      }
      flush(action);
      sum(addends, to + done, type, bytes_for(rank()) / size_of(type));
    }
  }

  // Each rank has its own run of `whole`, and gets the others.
  void share(const char* action, std::byte* whole, const Runs& runs) {
    for (int peer = 0; peer < size(); ++peer) {
      add(sends_, {peer, whole + runs.offset(rank()), runs.bytes(rank())});
      add(receives_, {peer, whole + runs.offset(peer), runs.bytes(peer)});
    }
    flush(action);
  }

  using Scratch = std::array<std::byte, kScratchBytes>;

  Transport& transport_;
  Group group_;
  std::unique_ptr<Scratch> scratch_ = std::make_unique_for_overwrite<Scratch>();
  std::vector<Message> sends_;
  std::vector<Message> receives_;
  std::atomic<int64_t> bytes_sent_ = 0;
};

}  // namespace

void check_messages(const Group& group, std::span<const Message> sends, std::span<const Message> receives) {
  for (const std::span<const Message> messages : {sends, receives}) {
    for (const Message& message : messages) {
      if (message.peer < 0 || message.peer >= group.size() || message.bytes < 0) {
        fail("a group of {} ranks cannot exchange {} bytes with rank {}", group.size(), message.bytes, message.peer);
      }
    }
  }
  if (!std::ranges::equal(with_peer(sends, group.rank), with_peer(receives, group.rank), {}, &Message::bytes,
                          &Message::bytes)) {
    fail("what rank {} sends to itself differs in length from what it receives", group.members[group.rank]);
  }
}

std::unique_ptr<Communicator> make_host_communicator(Transport& transport, const Group& group) {
  return std::make_unique<HostCommunicator>(transport, group);
}

}  // namespace spillway

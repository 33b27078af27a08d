#include <nccl.h>

#include <atomic>
#include <cstdlib>
#include <exception>

#include "runtime/cuda/check.h"
#include "runtime/cuda/nccl_watcher.h"
#include "runtime/ranks/job/group.h"
#include "runtime/ranks/job/transport.h"

namespace spillway {
namespace {

void check_nccl(ncclResult_t result, const char* action) {
  if (result == ncclSuccess) return;
  fail("NCCL failed in {}: {}. {} (NCCL_DEBUG=WARN tells more)", action, ncclGetErrorString(result),
       ncclGetLastError(nullptr));
}

ncclDataType_t nccl_type(DType type) {
  if (type == DType::kFp32) return ncclFloat32;
  return type == DType::kBf16 ? ncclBfloat16 : ncclFloat16;
}

void prepare_nccl() {
  // Otherwise NCCL would allocate its rings' buffers inside the first step.
  setenv("NCCL_RUNTIME_CONNECT", "0", 0);
  // Without it, communicators that run at once can deadlock.
  setenv("NCCL_LAUNCH_ORDER_IMPLICIT", "1", 0);
  int version = 0;
  check_nccl(ncclGetVersion(&version), "its start-up");
  if (version < NCCL_VERSION(2, 26, 0)) {
    refuse("NCCL is {}.{}, and only from 2.26 can several groups of ranks work at once; install a newer one",
           version / 10000, version % 10000 / 100);
  }
}

ncclUniqueId agree_on_id(Transport& transport, const Group& group) {
  ncclUniqueId id{};
  const auto message = [&](int member) {
    return Message{group.members[member], reinterpret_cast<std::byte*>(&id), sizeof(id)};
  };
  std::vector<Message> sends;
  std::vector<Message> receives;
  if (group.rank == 0) {
    check_nccl(ncclGetUniqueId(&id), "its start-up");
    for (int member = 1; member < group.size(); ++member) sends.push_back(message(member));
  } else {
    receives.push_back(message(0));
  }
  transport.exchange("NCCL's start-up", group.channel, sends, receives);
  return id;
}

class NcclCommunicator final : public Communicator {
 public:
  NcclCommunicator(Transport& transport, Group group) : watchdog_(transport.watchdog()), group_(std::move(group)) {
    prepare_nccl();
    cudaStream_t stream = nullptr;
    check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), "cudaStreamCreate");
    own_stream_.reset(stream);
    const ncclUniqueId id = agree_on_id(transport, group_);
    const Watchdog::Wait wait(watchdog_, "NCCL's start-up", group_.members);
    check_nccl(ncclCommInitRank(&nccl_, size(), id, rank()), "its start-up");
    watcher_ = std::make_unique<NcclWatcher>(watchdog_, nccl_);
  }

  ~NcclCommunicator() override {
    // After a failure the calls in flight may never finish, and only an abort stops their kernels.
    const bool has_failed = has_failed_ || std::uncaught_exceptions() > exceptions_at_start_;
    if (!has_failed) watcher_->drain();
    watcher_.reset();
    const Watchdog::Wait wait(watchdog_, "NCCL's shutdown", {});
    (has_failed ? ncclCommAbort : ncclCommDestroy)(nccl_);
  }

  NcclCommunicator(const NcclCommunicator&) = delete;
  NcclCommunicator& operator=(const NcclCommunicator&) = delete;

  int size() const override { return group_.size(); }
  int rank() const override { return group_.rank; }
  int64_t bytes_sent() const override { return bytes_sent_; }

  void report_failure(const std::string& reason) override {
    has_failed_ = true;
    watchdog_.report_failure(reason);
  }

  void all_reduce(const std::byte* from, std::byte* to, DType type, int64_t count, void* cuda_stream) override {
    issue("an all-reduce", group_.members, cuda_stream,
          [&](cudaStream_t stream) { return ncclAllReduce(from, to, count, nccl_type(type), ncclSum, nccl_, stream); });
    bytes_sent_ += 2 * count * size_of(type) * (size() - 1) / size();
  }

  void reduce_scatter(const std::byte* from, std::byte* to, DType type, int64_t count, void* cuda_stream) override {
    issue("a reduce-scatter", group_.members, cuda_stream, [&](cudaStream_t stream) {
      return ncclReduceScatter(from, to, count, nccl_type(type), ncclSum, nccl_, stream);
    });
    bytes_sent_ += count * size_of(type) * (size() - 1);
  }

  void all_gather(const std::byte* from, std::byte* to, int64_t bytes, void* cuda_stream) override {
    issue("an all-gather", group_.members, cuda_stream,
          [&](cudaStream_t stream) { return ncclAllGather(from, to, bytes, ncclUint8, nccl_, stream); });
    bytes_sent_ += bytes * (size() - 1);
  }

  void exchange(std::span<const Message> sends, std::span<const Message> receives, void* cuda_stream) override {
    check_messages(group_, sends, receives);
    std::vector<int> peers;
    for (const std::span<const Message> messages : {sends, receives}) {
      for (const Message& message : messages) {
        if (message.bytes > 0) peers.push_back(group_.members[message.peer]);
      }
    }
    if (peers.empty()) return;
    issue("an exchange", peers, cuda_stream, [&](cudaStream_t stream) {
      // NCCL keeps a group's first error for its end.
      ncclGroupStart();
      for (const auto& [peer, data, bytes] : sends) {
        if (bytes > 0) ncclSend(data, bytes, ncclUint8, peer, nccl_, stream);
      }
      for (const auto& [peer, data, bytes] : receives) {
        if (bytes > 0) ncclRecv(data, bytes, ncclUint8, peer, nccl_, stream);
      }
      return ncclGroupEnd();
    });
    for (const Message& message : sends) bytes_sent_ += message.peer == rank() ? 0 : message.bytes;
  }

 private:
  template <class Call>
  void issue(const char* action, const std::vector<int>& peers, void* cuda_stream, const Call& call) {
    cudaStream_t stream = cuda_stream != nullptr ? static_cast<cudaStream_t>(cuda_stream) : own_stream_.get();
    OwnedEvent begin = watcher_->mark(stream);
    {
      // The first call between two ranks connects them, and waits on the host.
      const Watchdog::Wait wait(watchdog_, action, peers);
      check_nccl(call(stream), action);
    }
    watcher_->watch({action, peers, std::move(begin), watcher_->mark(stream)});
    if (cuda_stream == nullptr) check(cudaStreamSynchronize(stream), action);
  }

  Watchdog& watchdog_;
  Group group_;
  int exceptions_at_start_ = std::uncaught_exceptions();
  Owned<cudaStream_t, cudaStreamDestroy> own_stream_;
  ncclComm_t nccl_ = nullptr;
  std::unique_ptr<NcclWatcher> watcher_;
  std::atomic<bool> has_failed_ = false;
  std::atomic<int64_t> bytes_sent_ = 0;
};

}  // namespace

std::unique_ptr<Communicator> make_nccl_communicator(Transport& transport, const Group& group) {
  return std::make_unique<NcclCommunicator>(transport, group);
}

void let_nccl_share_gpus(int rank, bool on_one_machine) {
  setenv("NCCL_HOSTID", fmt::format("spillway-rank-{}", rank).c_str(), 1);
  if (!on_one_machine) return;
  setenv("NCCL_SOCKET_IFNAME", "lo", 0);
  setenv("NCCL_IB_DISABLE", "1", 0);
}

}  // namespace spillway

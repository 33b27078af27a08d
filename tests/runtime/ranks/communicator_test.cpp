#include "runtime/ranks/communicator.h"

#include <array>
#include <atomic>
#include <future>
#include <thread>

#include "runtime/base/units.h"
#include "tests/support/backend_test.h"
#include "tests/support/ranks.h"

namespace spillway {
namespace {

using Bytes = std::vector<std::byte>;

Bytes stored(const std::vector<float>& values, DType type) {
  Bytes bytes(values.size() * size_of(type));
  convert(values.data(), DType::kFp32, bytes.data(), type, std::ssize(values));
  return bytes;
}

// Small whole numbers, whose sums are exact in every type and order. The period divides no size of a piece.
std::vector<float> pattern(int rank, int64_t count, int64_t first = 0) {
  std::vector<float> values(count);
  float* data = values.data();
  for (int64_t i = 0; i < count; ++i) data[i] = static_cast<float>((first + i) * (rank + 1) % 37 - 18);
  return values;
}

Bytes summed_pattern(int ranks, DType type, int64_t count, int64_t first = 0) {
  std::vector<float> sums(count);
  float* data = sums.data();
  for (int rank = 0; rank < ranks; ++rank) {
    int64_t i = 0;
    for (const float value : pattern(rank, count, first)) data[i++] += value;
  }
  return stored(sums, type);
}

Bytes letter(int from, int to, int64_t bytes) { return Bytes(bytes, static_cast<std::byte>(16 * from + to)); }

class CommunicatorTest : public test::BackendTest {
 protected:
  void on_ranks(std::initializer_list<int> counts, const std::function<void(World&, Communicator&)>& body) {
    const auto connected = [&](World& world) { body(world, *world.connect(0, world.rank(), on_gpu())); };
    for (const int ranks : counts) test::on_ranks(ranks, connected, {.on_gpu = on_gpu()});
    if (!on_gpu()) test::on_ranks(std::max(counts), connected, {.launcher = test::mpirun(std::max(counts))});
  }

  void* stream() { return device().stream().cuda_stream(); }
  std::byte* upload(const Bytes& bytes) { return device().upload(bytes); }
  std::byte* blank(size_t bytes) { return upload(Bytes(bytes, std::byte{0xff})); }
  bool holds(const std::byte* data, const Bytes& bytes) { return device().download(data, bytes.size()) == bytes; }
};
ON_EACH_BACKEND(CommunicatorTest);

TEST_P(CommunicatorTest, AllReduces) {
  on_ranks({2, 3, 4}, [&](World& world, Communicator& group) {
    for (const DType type : test::kTypes) {
      // Fewer than ranks, uneven, and more than the scratch memory holds.
      for (const int64_t count : {0, 1, 3, 1025, type == DType::kFp32 ? 1'100'003 : 4099}) {
        SCOPED_TRACE(fmt::format("{} of {}", count, name_of(type)));
        const Bytes mine = stored(pattern(world.rank(), count), type);
        const Bytes sums = summed_pattern(world.size(), type, count);
        std::byte* from = upload(mine);
        std::byte* to = blank(mine.size() + 4);
        group.all_reduce(from, to, type, count, stream());
        EXPECT_TRUE(holds(to, sums));
        EXPECT_TRUE(holds(to + mine.size(), Bytes(4, std::byte{0xff})));
        EXPECT_TRUE(holds(from, mine));
        group.all_reduce(from, from, type, count, nullptr);
        EXPECT_TRUE(holds(from, sums));
      }
    }
  });
}

TEST_P(CommunicatorTest, ReducesAndScatters) {
  on_ranks({2, 3, 4}, [&](World& world, Communicator& group) {
    for (const DType type : test::kTypes) {
      for (const int64_t count : {0, 1, type == DType::kBf16 ? 2'200'001 / world.size() : 1025}) {
        SCOPED_TRACE(fmt::format("{} of {}", count, name_of(type)));
        const Bytes sums = summed_pattern(world.size(), type, count, count * world.rank());
        std::byte* from = upload(stored(pattern(world.rank(), count * world.size()), type));
        for (std::byte* to : {blank(sums.size()), from + sums.size() * world.rank()}) {
          group.reduce_scatter(from, to, type, count, stream());
          EXPECT_TRUE(holds(to, sums));
        }
      }
    }
  });
}

TEST_P(CommunicatorTest, AllGathers) {
  on_ranks({2, 3, 4}, [&](World& world, Communicator& group) {
    for (const int64_t bytes : {0, 1, 100'003}) {
      Bytes all;
      for (int rank = 0; rank < world.size(); ++rank) all.insert(all.end(), bytes, static_cast<std::byte>(rank));
      std::byte* to = blank(all.size());
      group.all_gather(upload(letter(0, world.rank(), bytes)), to, bytes, stream());
      EXPECT_TRUE(holds(to, all)) << bytes;
      to = upload(letter(0, world.rank(), std::ssize(all)));
      group.all_gather(to + bytes * world.rank(), to, bytes, stream());
      EXPECT_TRUE(holds(to, all)) << bytes << " in place";
    }
  });
}

TEST_P(CommunicatorTest, ExchangesSeveralMessagesWithEveryRankAndItself) {
  on_ranks({2, 3, 4}, [&](World& world, Communicator& group) {
    const int me = world.rank();
    const auto length = [](int from, int to, int turn) { return int64_t{(from + 2 * to + turn) % 3} * 70'001; };
    std::vector<Message> sends;
    std::vector<Message> receives;
    std::vector<Bytes> expected;
    int64_t bytes_to_others = 0;
    for (int turn = 0; turn < 4; ++turn) {
      for (int peer = 0; peer < world.size(); ++peer) {
        const int64_t bytes = length(me, peer, turn);
        sends.push_back({peer, upload(letter(me + 4 * turn, peer, bytes)), bytes});
        bytes_to_others += peer == me ? 0 : bytes;
        expected.push_back(letter(peer + 4 * turn, me, length(peer, me, turn)));
        receives.push_back({peer, blank(expected.back().size()), std::ssize(expected.back())});
      }
    }
    group.exchange(sends, receives, stream());
    for (size_t i = 0; i < receives.size(); ++i) EXPECT_TRUE(holds(receives[i].data, expected[i])) << i;
    EXPECT_EQ(group.bytes_sent(), bytes_to_others);
    EXPECT_THROW(group.exchange({{{world.size(), blank(1), 1}}}, {}, stream()), Error);
    EXPECT_THROW(group.exchange({{{me, blank(2), 2}}}, {{{me, blank(1), 1}}}, stream()), Error);
  });
}

TEST_P(CommunicatorTest, SendsTheTextbookBytes) {
  on_ranks({2, 3, 4}, [&](World& world, Communicator& group) {
    constexpr int64_t kWhole = 4800;
    const int64_t part = kWhole / world.size();
    std::byte* data = upload(Bytes(kWhole));
    group.reduce_scatter(data, blank(part), DType::kBf16, part / 2, stream());
    EXPECT_EQ(group.bytes_sent(), kWhole - part);
    group.all_gather(blank(part), data, part, stream());
    EXPECT_EQ(group.bytes_sent(), 2 * (kWhole - part));
    group.all_reduce(data, data, DType::kFp32, kWhole / 4, stream());
    EXPECT_EQ(group.bytes_sent(), 4 * (kWhole - part));
  });
}

TEST_P(CommunicatorTest, GroupsFollowColorsAndKeysAndRunAtOnce) {
  on_ranks({3, 4}, [&](World& world, Communicator& everyone) {
    const auto half = world.connect(world.rank() % 2 - 7, -world.rank(), on_gpu());
    Bytes members;
    for (int rank = world.size() - 1; rank >= 0; --rank) {
      if (rank == world.rank()) {
        EXPECT_EQ(half->rank(), std::ssize(members));
      }
      if (rank % 2 == world.rank() % 2) members.push_back(static_cast<std::byte>(rank));
    }
    ASSERT_EQ(half->size(), std::ssize(members));
    std::byte* mine = upload({static_cast<std::byte>(world.rank())});
    std::byte* gathered = blank(members.size());
    std::byte* addend = upload(stored(pattern(world.rank(), 100), DType::kFp32));
    std::byte* sums = blank(400);
    // As in the executor, threads issue NCCL's calls in one order, and only the calls themselves overlap.
    std::atomic<int> issued = 0;
    const auto in_turn = [&](int turn, const auto& call) {
      while (on_gpu() && issued != turn) std::this_thread::yield();
      call();
      ++issued;
    };
    auto other_thread = std::async(std::launch::async, [&] {
      for (int i = 0; i < 10; ++i) in_turn(2 * i, [&] { half->all_gather(mine, gathered, 1, nullptr); });
    });
    for (int i = 0; i < 10; ++i)
      in_turn(2 * i + 1, [&] { everyone.all_reduce(addend, sums, DType::kFp32, 100, nullptr); });
    other_thread.get();
    EXPECT_TRUE(holds(gathered, members));
    EXPECT_TRUE(holds(sums, summed_pattern(world.size(), DType::kFp32, 100)));
  });
}

TEST_P(CommunicatorTest, CarriesAMessageOfMoreThan2GiB) {
  on_ranks({2}, [&](World& world, Communicator& group) {
    constexpr int64_t kBytes = 2 * kGiB + 5;
    constexpr std::array<int64_t, 4> kMarks = {0, kGiB, 2 * kGiB - 1, kBytes - 1};
    const MemoryHold memory = device().backend().allocate(kBytes);
    const std::array message = {Message{1 - world.rank(), memory.get(), kBytes}};
    if (world.rank() == 0) {
      for (int i = 0; i < 4; ++i) device().copy(memory.get() + kMarks[i], letter(1, i, 1).data(), 1);
      group.exchange(message, {}, nullptr);
      EXPECT_EQ(group.bytes_sent(), kBytes);
    } else {
      group.exchange({}, message, nullptr);
      for (int i = 0; i < 4; ++i) EXPECT_TRUE(holds(memory.get() + kMarks[i], letter(1, i, 1))) << i;
    }
  });
}

TEST(HostCommunicator, AddsInRankOrderInFp32AndRoundsOnce) {
  test::on_ranks(4, [](World& world) {
    const auto group = world.connect(0, world.rank(), false);
    // Each element belongs to another rank, where a ring would begin its sum.
    const auto expect_sum = [&](DType type, std::array<float, 4> addends, float sum) {
      Bytes data = stored(std::vector(4, addends[world.rank()]), type);
      group->all_reduce(data.data(), data.data(), type, 4, nullptr);
      EXPECT_EQ(data, stored(std::vector(4, sum), type)) << name_of(type);
    };
    expect_sum(DType::kFp32, {1, 0x1p25F, -0x1p25F, 0.5}, 0.5);
    expect_sum(DType::kFp32, {-0.0F, -0.0F, -0.0F, -0.0F}, -0.0F);
    expect_sum(DType::kBf16, {256, 1, 1, 0}, 258);
    expect_sum(DType::kFp16, {60000, 60000, -60000, 0}, 60000);
  });
}

}  // namespace
}  // namespace spillway

#include "chunks/tiers/pinned_pool.h"

#include <gmock/gmock.h>

#include <algorithm>
#include <cstring>
#include <map>

#include "runtime/base/random.h"
#include "runtime/base/units.h"
#include "tests/support/backend_test.h"

namespace spillway::test {
namespace {

using Pins = std::map<const std::byte*, int64_t>;

// Holds copies to CUDA's rule, and to ours that the host's side is pinned: it lies within one registration.
class StrictStream final : public Stream {
 public:
  StrictStream(std::unique_ptr<Stream> inner, const Pins& pins) : inner_(std::move(inner)), pins_(pins) {}

  void copy(std::byte* to, const std::byte* from, int64_t bytes) override {
    EXPECT_TRUE(is_in_one(to, bytes) || is_in_one(from, bytes));
    inner_->copy(to, from, bytes);
  }

  void record(Event& event) override { inner_->record(event); }
  void wait(Event& event) override { inner_->wait(event); }
  void synchronize() override { inner_->synchronize(); }

 private:
  bool is_in_one(const std::byte* data, int64_t bytes) const {
    return std::ranges::any_of(
        pins_, [&](const auto& pin) { return pin.first <= data && data + bytes <= pin.first + pin.second; });
  }

  std::unique_ptr<Stream> inner_;
  const Pins& pins_;
};

// A system with a limit for each call, and one for all together.
class StingyBackend final : public Backend {
 public:
  StingyBackend(Backend& inner, int64_t at_once, int64_t in_all) : inner_(inner), at_once_(at_once), left_(in_all) {}

  const DeviceInfo& device() const override { return inner_.device(); }
  int64_t used_bytes() const override { return inner_.used_bytes(); }
  MemoryHold allocate(int64_t bytes) override { return inner_.allocate(bytes); }
  std::unique_ptr<Event> make_event(bool timed) override { return inner_.make_event(timed); }
  std::unique_ptr<Kernels> make_kernels(Stream& stream) override { return inner_.make_kernels(stream); }
  std::unique_ptr<Stream> make_stream() override { return std::make_unique<StrictStream>(inner_.make_stream(), pins); }

  MemoryHold pin(std::byte* data, int64_t bytes) override {
    if (bytes > std::min(at_once_, left_)) fail("the system's own words");
    const std::shared_ptr<std::byte> held = inner_.pin(data, bytes);
    pins[data] = bytes;
    left_ -= bytes;
    return {data, [this, held](std::byte* start) { left_ += pins.extract(start).mapped(); }};
  }

  Pins pins;

 private:
  Backend& inner_;
  int64_t at_once_;
  int64_t left_;
};

class PinnedPools : public BackendTest {
 protected:
  static constexpr int64_t kBytes = 41 * kMiB + 100;
  static constexpr PinPieces kPieces{.most = 16 * kMiB, .least = 2 * kMiB};

  // Up from one place of the pool and down to another, so that pieces meet elsewhere on the way back.
  static void expect_copies_to_work(Backend& backend, const PinnedPool& pool) {
    constexpr int64_t kShift = 12345;
    std::vector<std::byte> bytes(kBytes - kShift);
    for (size_t i = 0; i < bytes.size(); i += 61) bytes[i] = static_cast<std::byte>(RandomKey{1}.bits(i));
    const MemoryHold arena = backend.allocate(kBytes);
    const std::unique_ptr<Stream> stream = pool.make_copy_stream();
    std::memcpy(pool.data(), bytes.data(), bytes.size());
    stream->copy(arena.get(), pool.data(), std::ssize(bytes));
    stream->copy(pool.data() + kShift, arena.get(), std::ssize(bytes));
    stream->synchronize();
    EXPECT_EQ(std::memcmp(pool.data() + kShift, bytes.data(), bytes.size()), 0);
  }

  std::vector<std::string> warnings_;
  Notify notify_ = [this](const std::string& line) { warnings_.push_back(line); };
};
ON_EACH_BACKEND(PinnedPools);

TEST_P(PinnedPools, PinEverythingInPiecesThatTheSystemTakes) {
  for (const auto& [at_once, pieces] : {std::pair<int64_t, size_t>{INT64_MAX, 3}, {9 * kMiB, 6}}) {
    StingyBackend backend(device().backend(), at_once, INT64_MAX);
    {
      const PinnedPool pool(backend, kBytes, notify_, kPieces);
      EXPECT_EQ(pool.pinned_bytes(), kBytes);
      EXPECT_EQ(backend.pins.size(), pieces);
      expect_copies_to_work(backend, pool);
    }
    EXPECT_TRUE(backend.pins.empty());
  }
  EXPECT_TRUE(warnings_.empty());
}

TEST_P(PinnedPools, PinWhatTheyCanAndLeaveRoomForTheStagingRing) {
  StingyBackend backend(device().backend(), INT64_MAX, 27 * kMiB);
  const PinnedPool pool(backend, kBytes, notify_, kPieces);
  EXPECT_EQ(pool.pinned_bytes(), 18 * kMiB);
  EXPECT_THAT(warnings_, ::testing::ElementsAre(::testing::HasSubstr("could not be pinned (the system's own words)")));
  expect_copies_to_work(backend, pool);
}

TEST_P(PinnedPools, CanBeEmpty) {
  const PinnedPool pool(device().backend(), 0, notify_);
  EXPECT_NE(pool.make_copy_stream(), nullptr);
  EXPECT_TRUE(warnings_.empty());
}

}  // namespace
}  // namespace spillway::test

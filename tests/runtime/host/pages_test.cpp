#include <gmock/gmock.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <list>
#include <vector>

#include "runtime/base/error.h"
#include "runtime/base/numeric.h"
#include "runtime/base/units.h"
#include "runtime/host/host.h"

namespace spillway {
namespace {

#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
constexpr bool kSanitized = true;
#else
constexpr bool kSanitized = false;
#endif

bool all_resident(const HostPages& pages) {
  std::vector<unsigned char> flags(ceil_div<int64_t>(pages.bytes(), sysconf(_SC_PAGESIZE)));
  return mincore(pages.data(), pages.bytes(), flags.data()) == 0 &&
         std::all_of(flags.begin(), flags.end(), [](unsigned char flag) { return (flag & 1) != 0; });
}

TEST(HostPages, AreAlignedResidentZeroedAndWritable) {
  const Topology topology;
  for (const int64_t bytes : {int64_t{1}, 4 * kKiB, 2 * kMiB, 17 * kMiB + 5}) {
    SCOPED_TRACE(bytes);
    const HostPages pages(bytes, topology);
    ASSERT_EQ(pages.bytes(), bytes);
    EXPECT_EQ(reinterpret_cast<intptr_t>(pages.data()) % (2 * kMiB), 0);
    EXPECT_TRUE(all_resident(pages));
    EXPECT_EQ(std::count(pages.data(), pages.data() + bytes, std::byte{0}), bytes);
    pages.data()[bytes - 1] = std::byte{7};
    EXPECT_EQ(pages.data()[bytes - 1], std::byte{7});
  }
}

TEST(HostPages, MayBeEmpty) {
  const HostPages pages(0, Topology());
  EXPECT_EQ(pages.bytes(), 0);
  EXPECT_EQ(pages.data(), nullptr);
}

TEST(HostPages, ImpossibleSizesAreErrors) {
  const Topology topology;
  EXPECT_THROW(HostPages(-1, topology), Error);
  EXPECT_THAT([&] { HostPages(int64_t{1} << 59, topology); },
              testing::ThrowsMessage<Refusal>(testing::HasSubstr("524288.0 TiB")));
}

// Allocators that round each block up to a power of two take 10 GiB here.
TEST(HostPages, FiveBlocksGrowTheProcessByTheirSum) {
  if (kSanitized) GTEST_SKIP() << "a sanitizer's own memory is counted too";
  const HostMemoryLimit limit = host_memory_limit();
  if (limit.available < 8 * kGiB) {
    GTEST_SKIP() << "needs 8 GiB, and " << limit.source << " allows " << format_bytes(limit.available);
  }
  const Topology topology;
  const int64_t before = resident_bytes();
  const auto growth = [&] { return static_cast<double>(resident_bytes() - before); };
  const double tolerance = 0.02 * 6 * kGiB;

  std::list<HostPages> blocks;
  for (int i = 0; i < 5; ++i) blocks.emplace_back(6 * kGiB / 5, topology);
  EXPECT_NEAR(growth(), 6 * kGiB, tolerance);

  blocks.clear();
  EXPECT_NEAR(growth(), 0, tolerance);
  EXPECT_GE(static_cast<double>(peak_resident_bytes() - before), 6 * kGiB - tolerance);
}

}  // namespace
}  // namespace spillway

#include "runtime/io/spill_file.h"

#include <gmock/gmock.h>

#include <algorithm>
#include <random>

#include "runtime/base/error.h"
#include "runtime/base/units.h"
#include "tests/runtime/io/file_size_limit.h"
#include "tests/support/files.h"

namespace spillway::test {
namespace {

namespace fs = std::filesystem;
using testing::HasSubstr;
using testing::ThrowsMessage;

TEST(SpillFile, HoldsAnyRangeFromAnyAddress) {
  constexpr int64_t kBytes = 3 * kMiB + 77;
  const ScratchFolder folder;
  SpillFile file(folder / "new/folder", kBytes);
  std::vector<std::byte> expected(kBytes);
  std::vector<std::byte> memory(kBytes + 2 * kDiskBlock);
  std::mt19937_64 random(1);
  const auto below = [&](int64_t end) { return static_cast<int64_t>(random() % end); };
  const auto some_range = [&](int64_t& offset) {
    offset = below(2) == 0 ? below(kBytes) : below(kBytes / kDiskBlock) * kDiskBlock;
    const int64_t length = std::min(kBytes - offset, std::array{below(9000), 2 * kDiskBlock, below(kBytes)}[below(3)]);
    const auto aligned = static_cast<int64_t>(kDiskBlock - reinterpret_cast<uintptr_t>(memory.data()) % kDiskBlock);
    return std::span(memory).subspan(aligned + (below(2) == 0 ? offset % kDiskBlock : below(kDiskBlock)), length);
  };
  for (int round = 0; round < 40; ++round) {
    int64_t offset = 0;
    const std::span out = some_range(offset);
    for (size_t i = 0; i < out.size(); i += 61) out[i] = static_cast<std::byte>(random());
    file.write(offset, out);
    std::ranges::copy(out, expected.begin() + offset);
    const std::span in = some_range(offset);
    file.read(offset, in);
    ASSERT_TRUE(std::equal(in.begin(), in.end(), expected.begin() + offset)) << round;
  }
  memory.resize(kBytes);
  file.read(0, memory);
  EXPECT_TRUE(memory == expected);
}

TEST(SpillFile, HasNoNameSoTwoShareAFolder) {
  const ScratchFolder folder;
  SpillFile one(folder.path(), 10);
  SpillFile other(folder.path(), 10);
  EXPECT_TRUE(fs::is_empty(folder.path()));
  std::array bytes = {std::byte{7}};
  one.write(3, bytes);
  other.read(3, bytes);
  EXPECT_EQ(bytes[0], std::byte{0});
}

TEST(SpillFile, IsRefusedWithoutRoomOrAFolder) {
  const ScratchFolder folder;
  write_file(folder / "file", "");
  EXPECT_THAT([&] { SpillFile(folder.path(), int64_t{1} << 60); },
              ThrowsMessage<Refusal>(HasSubstr("free some space")));
  EXPECT_THAT([&] { SpillFile(folder / "file", 1); }, ThrowsMessage<Refusal>(HasSubstr("--offload-dir")));
  EXPECT_THAT([&] { examine_disk(folder / "file/below"); }, ThrowsMessage<Refusal>(HasSubstr("is not a folder")));
  const FileSizeLimit limit(kMiB);
  EXPECT_THAT([&] { SpillFile(folder.path(), 2 * kMiB); }, ThrowsMessage<Refusal>(HasSubstr("cannot take 2.00 MiB")));
}

TEST(SpillFile, AnErrorOnAnyThreadReachesTheCaller) {
  const ScratchFolder folder;
  SpillFile file(folder.path(), 3 * kMiB);
  const std::vector<std::byte> bytes(3 * kMiB);
  const FileSizeLimit limit(2 * kMiB);
  EXPECT_THAT([&] { file.write(0, bytes); }, ThrowsMessage<Error>(HasSubstr("cannot write the spill file in")));
  EXPECT_NO_THROW(file.write(0, std::span(bytes).first(kMiB)));
}

}  // namespace
}  // namespace spillway::test

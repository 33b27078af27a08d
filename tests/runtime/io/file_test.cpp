#include "runtime/io/file.h"

#include <sys/stat.h>

#include <array>

#include "runtime/io/replace.h"
#include "tests/runtime/io/file_size_limit.h"
#include "tests/runtime/io/refusal.h"
#include "tests/support/files.h"

namespace spillway::test {
namespace {

namespace fs = std::filesystem;

int64_t entries_in(const fs::path& folder) { return std::distance(fs::directory_iterator(folder), {}); }

TEST(File, RefusesWhatIsNotAReadableFile) {
  const ScratchFolder folder;
  fs::create_symlink("gone", folder / "link");
  ASSERT_EQ(mkfifo((folder / "pipe").c_str(), 0600), 0);
  EXPECT_THAT([&] { File::open(folder / "absent"); }, IsRefused("absent", "No such file"));
  EXPECT_THAT([&] { File::open(folder / "link"); }, IsRefused("link to gone"));
  EXPECT_THAT([&] { File::open(folder / "pipe"); }, IsRefused("pipe", "not a regular file"));
  EXPECT_THAT([&] { File::open(folder.path()); }, IsRefused("not a regular file"));
}

TEST(File, ReadingPastTheEndFails) {
  const ScratchFolder folder;
  write_text(folder / "short", "abcde");
  std::array<std::byte, 4> out;
  EXPECT_THAT([&] { File::open(folder / "short").read(3, out); }, Fails("short", "5 bytes, not 7"));
  EXPECT_THAT([&] { read_text(folder / "short", 4); }, IsRefused("short", "limit of 4 B"));
  EXPECT_EQ(read_text(folder / "short", 5), "abcde");
}

TEST(File, FreeDiskIsCheckedForAPathThatDoesNotExistYet) {
  const ScratchFolder folder;
  EXPECT_NO_THROW(require_free_disk(folder / "a/b", 1, "a byte"));
  EXPECT_THAT([&] { require_free_disk(folder / "a/b", int64_t{1} << 60, "the test"); }, IsRefused("the test", "a/b"));
}

TEST(ReplaceFile, AWriteThatIsCutShortKeepsTheOldContent) {
  const ScratchFolder folder;
  replace_file(folder / "state", "first");
  replace_file(folder / "state", "second");
  const auto write_too_much = [&] {
    const FileSizeLimit limit(100);
    replace_file(folder / "state", std::string(200, 'x'));
  };
  EXPECT_THAT(write_too_much, Fails("cannot write", "state"));
  EXPECT_EQ(read_file(folder / "state"), "second");
  EXPECT_EQ(entries_in(folder.path()), 1);
}

TEST(StagedFolder, ReplacesTheTargetOnlyOnCommit) {
  const ScratchFolder folder;
  write_file(folder / "out/old", "old");
  for (const bool commit : {false, true}) {
    {
      StagedFolder staged(folder / "out/");
      write_text(staged.path() / "new", "new");
      if (commit) staged.commit();
    }
    EXPECT_EQ(fs::exists(folder / "out/old"), !commit);
    EXPECT_EQ(fs::exists(folder / "out/new"), commit);
    EXPECT_EQ(entries_in(folder.path()), 1);
  }
}

TEST(StagedFolder, ReplacesWhatALinkPointsTo) {
  const ScratchFolder folder;
  write_file(folder / "disk/real/old", "old");
  fs::create_directory_symlink("disk/real", folder / "out");
  StagedFolder staged(folder / "out");
  write_text(staged.path() / "new", "new");
  staged.commit();
  EXPECT_TRUE(fs::is_symlink(folder / "out"));
  EXPECT_EQ(read_file(folder / "disk/real/new"), "new");
}

TEST(StagedFolder, RefusesASecondWriterAndLeavesTheFirstAlone) {
  const ScratchFolder folder;
  StagedFolder first(folder / "out");
  write_text(first.path() / "new", "new");
  EXPECT_THAT([&] { StagedFolder second(folder / "out"); }, IsRefused("another process"));
  first.commit();
  EXPECT_EQ(read_file(folder / "out/new"), "new");
}

TEST(StagedFolder, LocksARegularFileAndTakesOverOneThatWasLeft) {
  const ScratchFolder folder;
  write_file(folder / ".out.spillway-lock", "");
  StagedFolder staged(folder / "out");
  EXPECT_FALSE(LockFile::try_take(folder / ".out.spillway-lock"));
  staged.commit();
  EXPECT_EQ(entries_in(folder.path()), 1);
}

TEST(StagedFolder, RecoversFromAProcessKilledBetweenTwoRenames) {
  const ScratchFolder folder;
  write_file(folder / ".out.spillway-partial/stale", "stale");
  write_file(folder / ".out.spillway-previous/old", "old");
  const StagedFolder staged(folder / "out");
  EXPECT_TRUE(fs::is_empty(staged.path()));
  EXPECT_EQ(read_file(folder / "out/old"), "old");
}

}  // namespace
}  // namespace spillway::test

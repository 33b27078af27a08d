#include <future>

#include "optim/data/token_cache.h"
#include "tests/optim/data/support.h"

namespace spillway::test {
namespace {

namespace fs = std::filesystem;
using testing::Contains;
using testing::HasSubstr;

std::vector<fs::path> files_in(const fs::path& folder, std::string_view extension) {
  std::vector<fs::path> files;
  for (const auto& entry : fs::recursive_directory_iterator(folder)) {
    if (entry.path().extension() == extension) files.push_back(entry.path());
  }
  return files;
}

// Token rows use the cache too once the file is large, and need no Python.
class Cache : public DataTest {
 protected:
  std::string large = numbered_rows({3, 4}) + std::string(8 << 20, '\n');
};

TEST_F(Cache, ReplacesADamagedEntry) {
  const std::vector<Ids> rows = ids_of(open(large));
  const fs::path entry = files_in(folder / "cache", ".tokens").at(0);
  const std::string good = read_file(entry);
  write_file(entry, good.substr(0, good.size() - 4));
  EXPECT_EQ(ids_of(open(large)), rows);
  EXPECT_THAT(notes, Contains(HasSubstr("is damaged")));
  EXPECT_EQ(read_file(entry), good);
}

TEST_F(Cache, KeepsNothingOfAFileThatWasRefused) {
  EXPECT_THROW(open(large + "oops"), Refusal);
  EXPECT_TRUE(fs::is_empty(folder / "cache/tokens"));
}

TEST_F(Cache, IsDoneWithoutIfItCannotBeWritten) {
  write_file(folder / "cache", "a file where the folder should be");
  EXPECT_EQ(open(large).sequences(), 2);
  EXPECT_THAT(notes, Contains(HasSubstr("set SPILLWAY_CACHE")));
}

TEST_F(Cache, LiesUnderXdgCacheHomeAndIsSharedByRanksThatStartTogether) {
  const ScopedVariable unset("SPILLWAY_CACHE", nullptr);
  const ScopedVariable xdg("XDG_CACHE_HOME", (folder / "xdg").c_str());
  write_file(folder / "rows.jsonl", large);
  options.sources = {folder / "rows.jsonl"};
  const auto rank = [&] { return Dataset::open(options, nullptr).fingerprint(); };
  auto other = std::async(std::launch::async, rank);
  const std::string ours = rank();
  EXPECT_EQ(ours, other.get());
  EXPECT_EQ(files_in(folder / "xdg/spillway", ".tokens").size(), 1u);
}

TEST_F(Cache, IsPrivateToItsUser) {
  fs::create_directories(folder / "cache/tokens");
  fs::permissions(folder / "cache/tokens", fs::perms::all);
  open(large);
  for (const fs::path& path : {folder / "cache/tokens", files_in(folder / "cache", ".tokens").at(0)}) {
    EXPECT_EQ(fs::status(path).permissions() & ~fs::perms::owner_all, fs::perms::none) << path;
  }
}

TEST_F(Cache, DropsWhatWasUsedLongestAgoButNothingThatIsHeld) {
  const auto entry = [&](int key, size_t tokens) {
    const auto write = [&](File& out) {
      const Ids ids(tokens, 1);
      data::TokenWriter writer(out);
      writer.add({ids, ids});
      writer.finish({});
    };
    return data::through_cache(fmt::format("{:016x}-0", key), "rows", write, notify);
  };
  const auto path = [&](int key) { return folder / fmt::format("cache/tokens/{:016x}-0.tokens", key); };
  const auto present = [&] {
    std::string keys;
    for (int key = 0; key < 4; ++key) keys += fs::exists(path(key)) ? std::to_string(key) : "";
    return keys;
  };
  const ScopedVariable limit("SPILLWAY_CACHE_LIMIT", "14MiB");
  std::optional held = entry(0, 3 << 20);
  for (const int key : {1, 2}) entry(key, 200'000);
  for (const int key : {0, 1, 2})
    fs::last_write_time(path(key), fs::last_write_time(path(key)) - std::chrono::hours(9 - key));
  write_file(folder / "cache/tokens/notes.txt", "not ours");
  entry(1, 200'000);
  entry(3, 200'000);
  EXPECT_EQ(present(), "013");
  held.reset();
  entry(2, 200'000);
  EXPECT_EQ(present(), "123");
  EXPECT_TRUE(fs::exists(folder / "cache/tokens/notes.txt"));
}

using TokenizerCache = TokenizerTest;

TEST_F(TokenizerCache, GoesByContentAndNeedsNoPythonOnAHit) {
  const std::string row = R"({"text": "the lake"})";
  const std::vector<Ids> rows = ids_of(open(row));
  const ScopedVariable python("SPILLWAY_PYTHON", (folder / "absent").c_str());
  options.seq_len = 100;
  EXPECT_EQ(ids_of(open(row, "renamed.jsonl")), rows);
  EXPECT_THAT(refusal(R"({"text": "the lane"})"), HasSubstr("cannot start"));
  use_template("marked");
  EXPECT_THAT(refusal(row), HasSubstr("cannot start"));
}

}  // namespace
}  // namespace spillway::test

#include "runtime/io/choice_cache.h"

#include <gtest/gtest.h>

#include "tests/support/files.h"

namespace spillway::test {
namespace {

TEST(ChoiceCache, KeepsTheChoicesOfRunsThatOverlap) {
  const ScratchFolder folder;
  const std::filesystem::path file = folder / "new/choices.json";
  ChoiceCache(file).add("a", "old");
  {
    ChoiceCache first(file);
    ChoiceCache second(file);
    EXPECT_EQ(first.find("a"), "old");
    first.add("a", "new");
    second.add("b", "other");
  }
  const ChoiceCache later(file);
  EXPECT_EQ(later.find("a"), "new");
  EXPECT_EQ(later.find("b"), "other");
  EXPECT_EQ(later.find("c"), "");
}

TEST(ChoiceCache, ReplacesADamagedFile) {
  const ScratchFolder folder;
  for (const char* damaged : {"", R"({"a": "cu)", R"({"a": 1})", "[]"}) {
    write_file(folder / "choices.json", damaged);
    EXPECT_EQ(ChoiceCache(folder / "choices.json").find("a"), "") << damaged;
    ChoiceCache(folder / "choices.json").add("a", "b");
    EXPECT_EQ(ChoiceCache(folder / "choices.json").find("a"), "b") << damaged;
  }
}

TEST(ChoiceCache, DoesWithoutAFile) {
  const ScratchFolder folder;
  write_file(folder / "file", "mine");
  for (const std::filesystem::path& file : {folder / "file/choices.json", std::filesystem::path()}) {
    ChoiceCache(file).add("a", "b");
    EXPECT_EQ(ChoiceCache(file).find("a"), "");
  }
  EXPECT_EQ(read_file(folder / "file"), "mine");
}

}  // namespace
}  // namespace spillway::test

#include "optim/session/smaller_runs.h"

#include <gmock/gmock.h>

#include "optim/session/command_line.h"
#include "optim/session/setting_table.h"
#include "runtime/base/units.h"
#include "tests/support/command.h"

namespace spillway::test {
namespace {

using ::testing::Contains;
using ::testing::ElementsAre;
using ::testing::IsEmpty;

std::vector<std::vector<std::string>> offers(const Settings& asked, const std::function<bool(const Settings&)>& fits) {
  Settings filled = asked;
  filled.seq_len = 2048;
  filled.precision = filled.grad_dtype = DType::kBf16;
  std::vector<std::vector<std::string>> all;
  for (const Settings& run : smaller_runs(asked, filled, fits)) all.push_back(flags_for(run));
  return all;
}

TEST(SmallerRuns, AChangeThatLosesNothingIsOfferedAlone) {
  const Settings asked{.prefetch = 2, .keep_gathered = true};
  EXPECT_THAT(offers(asked, [](const Settings& s) { return !s.keep_gathered || s.lora_rank > 0; }),
              ElementsAre(ElementsAre("--prefetch 2")));
}

TEST(SmallerRuns, TheLeastLossyComesFirstAndHasNoFlagThatSavesNothing) {
  const auto fits = [](const Settings& s) { return s.moments != Moments::kFp32 || s.lora_rank > 0; };
  EXPECT_THAT(offers({}, fits), ElementsAre(ElementsAre("--moments bf16"), ElementsAre("--lora-rank 16")));
}

TEST(SmallerRuns, SequencesAreCutNoShorterThanTheyMust) {
  const auto fits = [](const Settings& s) { return s.seq_len.value_or(2048) <= 512; };
  EXPECT_THAT(offers({}, fits), ElementsAre(ElementsAre("--seq-len 512")));
}

TEST(SmallerRuns, AQuantisedBaseIsOfferedWhereAnAdapterIsNotEnough) {
  const auto fits = [](const Settings& s) { return s.lora_rank > 0 && s.base_dtype == Codes::kNf4; };
  for (const Settings& asked : {Settings{}, Settings{.lora_rank = 16}}) {
    EXPECT_THAT(offers(asked, fits),
                ElementsAre(::testing::UnorderedElementsAre("--lora-rank 16", "--base-dtype nf4")));
  }
}

TEST(SmallerRuns, NoAdapterIsOfferedForRandomWeights) {
  EXPECT_THAT(offers({.from_scratch = true}, [](const Settings& s) { return s.lora_rank > 0; }), IsEmpty());
}

TEST(FlagsFor, SizesAreExact) {
  EXPECT_THAT(flags_for({.gpu_memory = 24 * kGiB, .host_memory = kMiB + 1}),
              ElementsAre("--gpu-memory 24GiB", "--host-memory 1048577"));
}

TEST(FlagsFor, EveryRepeatedFlagKeepsItsValuesApartAndInOrder) {
  Settings settings;
  std::vector<std::string> expected;
  for (const Setting& setting : setting_table(settings)) {
    if (setting.option.kind != Option::Kind::kRepeated) continue;
    for (const char* value : {"b c", "a"}) setting.option.read(value);
    expected.insert(expected.end(), {setting.option.name + " 'b c'", setting.option.name + " a"});
  }
  EXPECT_EQ(flags_for(settings), expected);
}

TEST(FlagsFor, AShellReadsBackAnyTextAsItWas) {
  for (const std::string name : {"it's $HOME; `id` *", "a\nb\x1b[2Jc 'é'", "~"}) {
    const std::string flag = flags_for({.model = name}).at(0);
    EXPECT_THAT(flag, ::testing::Not(Contains('\x1b')));
    EXPECT_EQ(Command({"bash", "-c", "printf %s " + flag}).wait().output, "--model" + name);
  }
}

}  // namespace
}  // namespace spillway::test

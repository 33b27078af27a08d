#include "optim/session/machine_profile.h"

#include <gtest/gtest.h>

#include <nlohmann/json.hpp>

#include "tests/support/files.h"

namespace spillway::test {
namespace {

TEST(MachineProfile, ReadsBackAsItWasSaved) {
  const ScratchFolder folder;
  write_file(folder / "profile.json", machine_profile_text(reference_machine()));
  EXPECT_EQ(machine_profile_text(read_machine_profile(folder / "profile.json")),
            machine_profile_text(reference_machine()));
}

TEST(MachineProfile, Version1HasItsAttentionRateConverted) {
  const ScratchFolder folder;
  nlohmann::json old = nlohmann::json::parse(machine_profile_text(reference_machine()));
  old["version"] = 1;
  old["rates"]["attention_flops"] = 350e12;
  write_file(folder / "profile.json", old.dump());
  const Rates rates = read_machine_profile(folder / "profile.json").rates;
  EXPECT_NEAR(rates.attention_flops / reference_machine().rates.attention_flops, 1, 0.01);
  EXPECT_EQ(rates.product_flops, reference_machine().rates.product_flops);
}

}  // namespace
}  // namespace spillway::test

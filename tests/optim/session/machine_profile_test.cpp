#include "optim/session/machine_profile.h"

#include <gmock/gmock.h>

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

TEST(MachineProfile, KeepsADisk) {
  const ScratchFolder folder;
  Machine machine = reference_machine();
  machine.disk_bytes = 12345;
  machine.rates.disk = {7e9, 3e9, 0.75};
  write_file(folder / "profile.json", machine_profile_text(machine));
  const Machine read = read_machine_profile(folder / "profile.json");
  EXPECT_EQ(read.disk_bytes, 12345);
  EXPECT_THAT(read.rates.disk, ::testing::FieldsAre(7e9, 3e9, 0.75));
}

// `doctor --save` of the first release wrote it.
TEST(MachineProfile, AStoredVersion2ProfileOpens) {
  const Machine machine = read_machine_profile(fixture("profile_v2/machine.json"));
  EXPECT_EQ(machine.host_bytes, 23034115657);
  EXPECT_EQ(machine.rates.attention_flops, 15363164421.327995);
  EXPECT_EQ(machine_profile_text(machine), read_file(fixture("profile_v2/machine.json")));
}

TEST(MachineProfile, AnotherVersionIsRefusedWithTheRemedy) {
  const ScratchFolder folder;
  nlohmann::json other = nlohmann::json::parse(machine_profile_text(reference_machine()));
  for (const int version : {1, 3}) {
    other["version"] = version;
    write_file(folder / "profile.json", other.dump());
    EXPECT_THAT([&] { read_machine_profile(folder / "profile.json"); },
                ::testing::ThrowsMessage<Refusal>(::testing::HasSubstr("doctor --save")));
  }
}

}  // namespace
}  // namespace spillway::test

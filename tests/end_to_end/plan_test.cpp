// Plans and refusals for other machines, at the size of real models.

#include <gmock/gmock.h>

#include <regex>

#include "runtime/io/json.h"
#include "tests/end_to_end/program_run.h"

namespace spillway::test {
namespace {

using ::testing::HasSubstr;

class PlanCommand : public ::testing::Test {
 protected:
  // 1.9 billion parameters, which take 24.5 GiB.
  PlanCommand() { write_file(folder_ / "model/config.json", R"({"model_type": "llama", "num_hidden_layers": 8})"); }

  ProgramRun run(const std::string& line) const { return run_in(folder_, words(line)); }

  ScratchFolder folder_;
};

TEST_F(PlanCommand, EachCommandInARefusalRunsAsItIsPrinted) {
  const ProgramRun refused =
      run("plan --model model --machine rtx4090 --machine-memory 10GiB --gpu-memory 8GiB --batch 2");
  ASSERT_EQ(refused.status, 2);
  const std::regex command("\n  spillway (.+)");
  std::vector<std::string> lines;
  for (std::sregex_iterator found(refused.err.begin(), refused.err.end(), command), end; found != end; ++found) {
    lines.push_back(found->str(1));
    const ProgramRun planned = run(lines.back() + " --json");
    ASSERT_EQ(planned.status, 0) << planned.err;
    const Json plan = Json::parse(planned.out, "the plan");
    EXPECT_TRUE(plan["estimated"].boolean());
    EXPECT_LE(plan["device_bytes"].number(), 8 * kGiB);
    EXPECT_LE(plan["host_bytes"].number(), 10 * kGiB);
  }
  EXPECT_THAT(lines, ::testing::ElementsAre(HasSubstr("--moments"), HasSubstr("--lora-rank"))) << refused.err;
}

TEST_F(PlanCommand, RanksShareTheirMachinesHost) {
  const std::string job = "plan --model model --machine h100 --nproc 2 --batch 2 --gpu-memory 8GiB --machine-memory ";
  const ProgramRun refused = run(job + "16GiB");
  EXPECT_EQ(refused.status, 2);
  EXPECT_THAT(refused.err, HasSubstr("2 ranks share a host of 16.00 GiB"));

  const Json plan = Json::parse(run(job + "40GiB --json").out, "the plan");
  EXPECT_EQ(plan["machine_host_bytes"].items(1).at(0).number(), 2 * plan["host_bytes"].number());
  EXPECT_LE(plan["host_bytes"].number(), 20 * kGiB);
}

}  // namespace
}  // namespace spillway::test

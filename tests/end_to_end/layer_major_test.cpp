#include <fmt/core.h>

#include "tests/end_to_end/resume_support.h"

namespace spillway::test {
namespace {

using LayerMajorRuns = RunFolderTest;

// Each rank has five micro-batches, so the last round has empty slots.
TEST_F(LayerMajorRuns, GiveTheSameBitsOnEveryKindOfMesh) {
  int index = 0;
  const std::string experts = "--ep 2 --batch 10 --model " + fixture("models/mixtral").string();
  for (const std::string mesh : {"--zero 1 --batch 10", "--zero 3 --batch 10 --precision bf16",
                                 "--tp 2 --sequence-parallel --batch 5", experts.c_str()}) {
    const std::string flags = mesh + " --nproc 2 --steps 3 --seq-len 32 --micro-batch 1 --layer-major ";
    const std::string apart = fmt::format("apart{}", ++index);
    const std::string together = fmt::format("together{}", index);
    run(train(apart, flags + "1"));
    EXPECT_THAT(run(train(together, flags + "2")), testing::HasSubstr("2 through each layer together"));
    expect_same_result(together, apart);
  }
}

TEST_F(LayerMajorRuns, AreRefusedWhereTheyCannotKeepThePromise) {
  EXPECT_THAT(run("plan --model model --nproc 2 --pp 2 --layer-major 2", 2), testing::HasSubstr("--pp"));
  EXPECT_THAT(run("plan --deterministic --layer-major 2 --model " + fixture("models/gpt2").string(), 2),
              testing::HasSubstr("tied embedding"));
}

}  // namespace
}  // namespace spillway::test

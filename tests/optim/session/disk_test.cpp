// Sessions whose state lives on the disk.

#include <gmock/gmock.h>

#include "placement/trace/usage.h"
#include "tests/support/backend_test.h"
#include "tests/support/files.h"
#include "tests/support/training.h"

namespace spillway::test {
namespace {

// About half of what would live on the host goes to the disk.
Placer spilled_at_random(uint64_t seed, int micro_batch) {
  return [=](const Workload& workload) {
    Placement placement = at_random(seed, micro_batch)(workload);
    uint32_t drawn = 0;
    const auto spills = [&] { return RandomKey{seed}.with(1).bits(drawn++) % 3 > 0; };
    for (ChunkPlacement& chunk : placement.chunks) {
      for (Space* home : {&chunk.weights, &chunk.gradients}) {
        if (*home == Space::kHost && spills()) *home = Space::kDisk;
      }
    }
    for (UpdatePath& path : placement.slices) {
      if (path == UpdatePath::kHost && spills()) path = UpdatePath::kDiskHost;
      if (path == UpdatePath::kStreamed && spills()) path = UpdatePath::kDiskStreamed;
    }
    return placement;
  };
}

class OnDisk : public BackendTest {
 protected:
  Recipe small(const StateFormat& format) const {
    Recipe recipe = Recipe{.backend = GetParam()}.with(format);
    recipe.session.offload_dir = folder_.path();
    return recipe;
  }

  ScratchFolder folder_;
};
ON_EACH_BACKEND(OnDisk);

TEST_P(OnDisk, EveryStateFormatKeepsItsBits) {
  const std::vector<StateFormat> formats = all_formats();
  for (size_t seed = 0; seed < formats.size(); seed += 2) {
    SCOPED_TRACE(describe(formats[seed]));
    Recipe recipe = small(formats[seed]);
    recipe.step.max_grad_norm = seed % 4 == 0 ? 1 : 0;
    recipe.config.tied_embeddings = seed % 8 < 4;
    const int micro_batch = 1 + static_cast<int>(seed % 3);
    EXPECT_EQ(first_difference(outcome(recipe.with(spilled_at_random(seed, micro_batch))),
                               outcome(recipe.with(statically({}, micro_batch)))),
              "");
  }
}

// The embedding is many pieces, and goes round the ring several times.
TEST_P(OnDisk, LargeBuffersPassThroughASmallRing) {
  Recipe recipe = small({});
  recipe.config.vocabulary = 30000;
  recipe.config.tied_embeddings = true;
  recipe.step.chunk_size = 1 << 20;
  Training training(recipe.with([](const Workload& workload) {
    Placement placement = statically({1, 1, 1, 1}, 3, {.prefetch = 0})(workload);
    std::ranges::fill(placement.slices, UpdatePath::kDiskStreamed);
    return placement;
  }));
  EXPECT_LT(training->plan().schedule.bytes_in(Space::kHost), training->plan().footprint.disk / 4);
  EXPECT_EQ(first_difference(outcome(training), outcome(recipe.with(statically({}, 3)))), "");
}

TEST_P(OnDisk, StateCanBeReadAndEvaluatedBetweenSteps) {
  for (const int seed : {1, 2, 3}) {
    Recipe recipe = small({DType::kBf16, DType::kBf16, true, Moments::kInt8});
    recipe.step.open_ended = seed == 2;
    Training plain(recipe.with(statically({}, seed)));
    Training spilled(recipe.with(spilled_at_random(seed, seed)));
    ASSERT_GT(moved_bytes(spilled->plan(), kDiskWriteStream), 0);
    const Rows rows = Rows::random({20, 9, 24}, 7);
    for (int step = 0; step < 3; ++step) {
      EXPECT_EQ(spilled->step(rows.unpacked()).loss, plain->step(rows.unpacked()).loss);
      EXPECT_EQ(first_difference(spilled.gradients(), plain.gradients()), "");
      if (step == 0) spilled.state();
      if (step == 1) {
        EXPECT_EQ(spilled->forward(rows.unpacked()).loss, plain->forward(rows.unpacked()).loss);
      }
    }
    EXPECT_EQ(first_difference(spilled.state(), plain.state()), "");
  }
}

}  // namespace
}  // namespace spillway::test

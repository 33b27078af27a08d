// No machine that runs the tests need have several GPUs, so the ranks get a driver that pretends to.

#include <gtest/gtest.h>

#include <array>
#include <cstdlib>

#include "runtime/kernels/backend.h"
#include "tests/support/ranks.h"

namespace spillway {
namespace {

TEST(GpuChoice, EachLocalRankPutsItsOwnGpuFirstAndStillSeesTheOthers) {
#ifndef SPILLWAY_HAS_CUDA
  GTEST_SKIP() << "this build has no CUDA backend";
#endif
  const char* path = std::getenv("LD_LIBRARY_PATH");
  const std::vector<std::string> with_four_gpus = {
      "env", "CUDA_VISIBLE_DEVICES=2,3,5,7",
      std::string("LD_LIBRARY_PATH=" SPILLWAY_FAKE_DRIVER) + (path != nullptr ? std::string(":") + path : "")};
  const auto body = [](World& world) {
    constexpr std::array kOrders = {"2,3,5,7", "3,5,7,2", "5,7,2,3", "7,2,3,5", "2,3,5,7"};
    for (int again = 0; again < 2; ++again) {
      choose_gpu(world.local_rank());
      EXPECT_STREQ(std::getenv("CUDA_VISIBLE_DEVICES"), kOrders[world.local_rank()]);
    }
  };
  test::on_ranks(5, body, {.launcher = with_four_gpus});
}

}  // namespace
}  // namespace spillway

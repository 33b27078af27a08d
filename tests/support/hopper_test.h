#pragma once

#include "tests/support/backend_test.h"

namespace spillway::test {

// For kernels that only the CPU and Hopper have.
class HopperTest : public BackendTest {
 protected:
  void SetUp() override {
    BackendTest::SetUp();
    if (!IsSkipped() && on_gpu() && gpu_abilities().generation() != 9) GTEST_SKIP() << "this needs a Hopper GPU";
  }
};

}  // namespace spillway::test

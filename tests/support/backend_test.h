#pragma once

#include <gtest/gtest.h>

#include <array>
#include <optional>

#include "runtime/base/error.h"
#include "tests/support/device.h"

namespace spillway::test {

constexpr std::array kTypes = {DType::kFp32, DType::kBf16, DType::kFp16};

// A test that runs once on each backend. `--gtest_filter=*cuda*` picks those on the GPU.
class BackendTest : public ::testing::TestWithParam<std::string> {
 protected:
  void SetUp() override {
    if (on_gpu() && !why_no_gpu().empty()) GTEST_SKIP() << why_no_gpu();
  }

  static bool on_gpu() { return GetParam() == "cuda"; }

  Device& device() { return device_ ? *device_ : device_.emplace(GetParam()); }
  Kernels& kernels() { return device().kernels(); }

  // Calls body(type, view) for every type and every way that a matrix can lie in memory.
  template <class Body>
  void for_each_view(const Body& body) {
    for (const DType type : kTypes) {
      for (const View view : {View::kCompact, View::kStrided, View::kUnaligned}) {
        SCOPED_TRACE(fmt::format("{}, view {}", name_of(type), static_cast<int>(view)));
        body(type, view);
        device().release();
      }
    }
  }

 private:
  std::optional<Device> device_;
};

}  // namespace spillway::test

#define ON_BACKENDS(suite, ...) \
  INSTANTIATE_TEST_SUITE_P(On, suite, ::testing::Values(__VA_ARGS__), [](const auto& test) { return test.param; })

#define ON_EACH_BACKEND(suite) ON_BACKENDS(suite, "cpu", "cuda")

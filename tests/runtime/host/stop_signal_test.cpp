#include "runtime/host/stop_signal.h"

#include <gtest/gtest.h>

#include <chrono>
#include <thread>

namespace spillway {
namespace {

TEST(StopSignal, TakesACtrlCThatArrivesTwiceForOne) {
  {
    const StopSignal stop;
    EXPECT_FALSE(StopSignal::received());
    for (const int number : {SIGINT, SIGINT, SIGTERM}) std::raise(number);
    EXPECT_TRUE(StopSignal::received());
  }
  EXPECT_FALSE(StopSignal::received());
}

TEST(StopSignal, TakesAHangupUnlessItIsIgnored) {
  const auto earlier = std::signal(SIGHUP, SIG_DFL);
  for (const bool ignored : {false, true}) {
    std::signal(SIGHUP, ignored ? SIG_IGN : SIG_DFL);
    const StopSignal stop;
    std::raise(SIGHUP);
    EXPECT_EQ(StopSignal::received(), !ignored);
  }
  EXPECT_TRUE(ignores_hangup());
  std::signal(SIGHUP, earlier);
}

TEST(StopSignalDeathTest, ALaterCtrlCEndsTheProcess) {
  const auto press_twice = [] {
    const StopSignal stop;
    std::raise(SIGINT);
    std::this_thread::sleep_for(std::chrono::milliseconds(1100));
    std::raise(SIGINT);
  };
  EXPECT_EXIT(press_twice(), testing::KilledBySignal(SIGINT), "");
}

}  // namespace
}  // namespace spillway

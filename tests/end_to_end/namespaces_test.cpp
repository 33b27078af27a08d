#include <gtest/gtest.h>
#include <unistd.h>

#include <array>
#include <sstream>

#include "runtime/base/error.h"
#include "runtime/io/json.h"
#include "tests/support/command.h"

namespace spillway {
namespace {

using Words = std::vector<std::string>;

constexpr std::array kAddresses = {"10.0.0.1", "10.0.0.2"};

test::Outcome run(const Words& words) { return test::Command(words).wait(); }

// Two made-up machines: network namespaces that a veth pair joins to each other, and to nothing else.
class NetworkNamespaces : public testing::Test {
 protected:
  void SetUp() override {
    if (geteuid() != 0) GTEST_SKIP() << "only root can make network namespaces";
    const std::array<Words, 4> needs = {
        {{"ip", "netns", "add", name(0)},
         {"ip", "netns", "add", name(1)},
         {"ip", "link", "add", "wire", "netns", name(0), "type", "veth", "peer", "name", "wire", "netns", name(1)},
         {"unshare", "--uts", "true"}}};
    for (const Words& words : needs) {
      if (const test::Outcome made = run(words); made.status != 0) {
        GTEST_SKIP() << "iproute2 is missing, or may not make namespaces here: " << made.output;
      }
    }
    for (int host = 0; host < 2; ++host) {
      ip(host, {"address", "add", fmt::format("{}/24", kAddresses[host]), "dev", "wire"});
      ip(host, {"link", "set", "wire", "up"});
      ip(host, {"link", "set", "lo", "up"});
    }
    // It stands in for ssh, which gets a host and then a line for that host's shell.
    test::write_file(folder_ / "remote", fmt::format(R"(#!/bin/sh
shift
exec ip netns exec {} unshare --uts sh -c "hostname second; $*"
)",
                                                     name(1)));
    std::filesystem::permissions(folder_ / "remote", std::filesystem::perms::owner_all);
  }

  void TearDown() override {
    for (int host = 0; host < 2; ++host) run({"ip", "netns", "delete", name(host)});
  }

  // One rank on each.
  Words mpirun() const {
    return {"ip",
            "netns",
            "exec",
            name(0),
            "mpirun",
            "--allow-run-as-root",
            "--bind-to",
            "none",
            "--mca",
            "plm_rsh_agent",
            folder_ / "remote",
            "--mca",
            "btl",
            "self,tcp",
            "--host",
            fmt::format("{},{}", kAddresses[0], kAddresses[1]),
            "-n",
            "2"};
  }

  static int64_t bytes_sent_by(int host) {
    return std::stoll(
        run({"ip", "netns", "exec", name(host), "cat", "/sys/class/net/wire/statistics/tx_bytes"}).output);
  }

  test::ScratchFolder folder_;

 private:
  static std::string name(int host) { return fmt::format("spillway-test-{}-{}", getpid(), host); }

  static void ip(int host, Words words) {
    words.insert(words.begin(), {"ip", "-n", name(host)});
    if (const test::Outcome outcome = run(words); outcome.status != 0) fail("ip failed: {}", outcome.output);
  }
};

std::vector<double> train(Words words, const std::filesystem::path& out) {
  words.insert(words.end(),
               {test::program_path(), "train", "--model", test::fixture("models/llama"), "--random-data", "--seq-len",
                "16", "--batch", "4", "--steps", "5", "--lr", "1e-2", "--device", "cpu", "--no-save", "--out", out});
  const test::Outcome outcome = test::Command(words, {"SPILLWAY_CACHE=" + out.parent_path().string()}).wait();
  if (outcome.status != 0) fail("status {}:\n{}", outcome.status, outcome.output);
  std::vector<double> losses;
  std::istringstream lines(test::read_file(out / "metrics.jsonl"));
  for (std::string line; std::getline(lines, line);) losses.push_back(Json::parse(line, "metrics")["loss"].number());
  return losses;
}

TEST_F(NetworkNamespaces, TwoRanksTrainTogetherAndGiveTheLossesOfOne) {
  const std::vector<double> alone = train({}, folder_ / "alone");
  const std::vector<double> together = train(mpirun(), folder_ / "together");
  ASSERT_EQ(alone.size(), 5);
  ASSERT_EQ(together.size(), 5);
  for (size_t step = 0; step < alone.size(); ++step) EXPECT_NEAR(together[step], alone[step], 1e-5) << step;
  // The gradients crossed the wire: at least half of them each way, in every step.
  const auto weight_bytes = std::filesystem::file_size(test::fixture("models/llama/model.safetensors"));
  for (int host = 0; host < 2; ++host) EXPECT_GT(bytes_sent_by(host), 5 * weight_bytes / 2);
}

}  // namespace
}  // namespace spillway

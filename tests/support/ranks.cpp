#include "tests/support/ranks.h"

#include <gtest/gtest.h>

#include <array>
#include <cstdio>
#include <cstdlib>

#include "runtime/kernels/backend.h"
#include "runtime/ranks/job/launcher.h"
#include "runtime/ranks/launch/launch.h"

namespace spillway::test {
namespace {

constexpr const char* kCallVariable = "SPILLWAY_TEST_CALL";
constexpr const char* kGpuVariable = "SPILLWAY_TEST_ON_GPU";

// A fixture may start CUDA, to see whether to skip, before its case gets to join the world.
class GpuChoice : public testing::Environment {
  void SetUp() override {
    const std::optional<Launcher> launcher = find_launcher();
    if (launcher && std::getenv(kGpuVariable) != nullptr) choose_gpu(launcher->local_rank);
  }
};
const testing::Environment* const kGpuChoice = testing::AddGlobalTestEnvironment(new GpuChoice);

// Tells the calls of one case apart.
std::string name_this_call() {
  const int earlier = testing::UnitTest::GetInstance()->current_test_info()->result()->test_property_count();
  std::string name = fmt::format("ranks_{}", earlier);
  testing::Test::RecordProperty(name, "started");
  return name;
}

[[noreturn]] void be_a_rank(int ranks, const RankBody& body, const RankOptions& options) {
  int status = 0;
  try {
    launch_ranks(ranks);
    if (options.before_joining) options.before_joining(find_launcher().value_or(Launcher{}).rank);
    const std::unique_ptr<World> world =
        join_world({options.timeout_seconds, [](const std::string& line) { std::puts(line.c_str()); }, options.on_gpu,
                    options.on_end});
    const testing::ScopedTrace trace(__FILE__, __LINE__, fmt::format("rank {} of {}", world->rank(), ranks));
    body(*world);
    if (testing::Test::HasFailure()) fail("an expectation failed");
  } catch (const std::exception& error) {
    status = dynamic_cast<const Refusal*>(&error) != nullptr ? 2 : 1;
    report_exit(status, error.what());
  }
  if (status == 0) std::puts("[ a rank is done ]");
  std::fflush(stdout);
  std::_Exit(status);
}

}  // namespace

std::unique_ptr<Command> start_ranks(int ranks, const RankBody& body, const RankOptions& options) {
  const std::string call = name_this_call();
  if (const char* wanted = std::getenv(kCallVariable)) {
    static std::array<char, BUFSIZ> buffer;  // Only with a new one does a stream that was used change its mode.
    std::setvbuf(stdout, buffer.data(), _IOLBF, buffer.size());
    if (call == wanted) be_a_rank(ranks, body, options);
    return nullptr;
  }
  const testing::TestInfo& test = *testing::UnitTest::GetInstance()->current_test_info();
  std::vector<std::string> words = options.launcher;
  words.insert(words.end(), {std::filesystem::read_symlink("/proc/self/exe"), "--gtest_brief=1",
                             fmt::format("--gtest_filter={}.{}", test.test_suite_name(), test.name())});
  std::vector<std::string> variables = {fmt::format("{}={}", kCallVariable, call)};
  if (options.on_gpu) variables.push_back(fmt::format("{}=1", kGpuVariable));
  return std::make_unique<Command>(std::move(words), std::move(variables));
}

void on_ranks(int ranks, const RankBody& body, const RankOptions& options) {
  const std::unique_ptr<Command> job = start_ranks(ranks, body, options);
  if (!job) return;
  const Outcome outcome = job->wait();
  // A rank that never reached the call would exit with 0 too.
  if (outcome.status != 0 || outcome.output.find("[ a rank is done ]") == std::string::npos) {
    ADD_FAILURE() << "On " << ranks << " ranks, with status " << outcome.status << ":\n" << outcome.output;
  }
}

std::vector<std::string> mpirun(int ranks, const std::vector<std::string>& flags) {
  // As variables, since Open MPI 5 passes over those that it does not know, but not over flags.
  std::vector<std::string> words = {"env", "OMPI_MCA_plm=isolated", "OMPI_MCA_btl=self,vader",
                                    "OMPI_MCA_oob_tcp_if_include=lo"};
  words.insert(words.end(), {"mpirun", "--allow-run-as-root", "--oversubscribe", "-n", std::to_string(ranks)});
  words.insert(words.end(), flags.begin(), flags.end());
  return words;
}

}  // namespace spillway::test

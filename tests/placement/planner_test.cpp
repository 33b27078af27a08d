// Cases that are small enough to work out by hand.

#include <gtest/gtest.h>

#include <algorithm>

#include "placement/cost/simulator.h"
#include "placement/policy/choices.h"
#include "runtime/base/error.h"
#include "tests/support/tiny_schedule.h"

namespace spillway {
namespace {

constexpr int64_t kUnit = 1024;

// A copy of one unit takes a second alone. Anything else on the link or the host's memory halves a rate.
constexpr Rates kRates{.upload_bytes = kUnit,
                       .download_bytes = kUnit,
                       .duplex_bytes = kUnit / 2.0,
                       .host_update_bytes = 2,
                       .contended_update_bytes = 1,
                       .contended_duplex_bytes = kUnit / 4.0};

// A program of one section, each of whose tasks takes four seconds and touches whole buffers.
class Sketch {
 public:
  BufferId buffer(BufferKind kind, Space home = Space::kDevice, int64_t units = 1) {
    return program.add({"", kind, units * kUnit, home});
  }

  Task& task(int visit, const std::vector<std::pair<BufferId, Access>>& uses) {
    Task& task = program.tasks.emplace_back(Task{.op = &op, .visit = visit});
    for (const auto& [id, access] : uses) task.operands.push_back({id, access, 0, program.buffers[id].bytes});
    return task;
  }

  Lowered lowered(int turn = 0, int prefetch = 0) {
    program.sections = {{0, turn, static_cast<int>(program.tasks.size())}};
    Lowered result = lower(program);
    result.task_seconds.assign(program.tasks.size(), 4);
    lengthen_lifetimes(result, kRates, prefetch);
    assign_addresses(result);
    return result;
  }

  test::LambdaOp op;
  Program program;
};

// "0^ 2v" is an upload before task 0 and a download after task 2; "2v'" is a copy on the other side of its task.
std::string copies(const Lowered& lowered) {
  std::string text;
  for (const Transfer& transfer : lowered.transfers) {
    const bool up = transfer.stream == kUploadStream;
    text += (text.empty() ? "" : " ") + std::to_string(transfer.task) + (up ? "^" : "v") +
            (transfer.after == up ? "'" : "");
  }
  return text;
}

int64_t device_units(const Lowered& lowered) { return lowered.space_bytes[static_cast<int>(Space::kDevice)] / kUnit; }

double seconds(const Lowered& lowered) {
  return simulate(derive_dependencies(lowered, lowered.program.sections[0], kRates), kRates).seconds;
}

TEST(Lowering, ACopyPassesThroughEachMemoryOnItsRoute) {
  Sketch sketch;
  const BufferId state = sketch.buffer(BufferKind::kState, Space::kDisk);
  sketch.task(0, {{state, Access::kUpdate}});
  sketch.task(1, {{state, Access::kRead}}).site = Space::kHost;
  sketch.program.sections = {{0, 0, 2}};
  const Lowered lowered = lower(sketch.program);

  std::vector<StreamId> streams;
  for (const Transfer& hop : lowered.transfers) {
    streams.push_back(hop.stream);
    const Link& link = *link_on(hop.stream);
    EXPECT_EQ(lowered.storages[hop.from.storage].space, link.from);
    EXPECT_EQ(lowered.storages[hop.to.storage].space, link.to);
  }
  ASSERT_EQ(streams, (std::vector{kDiskReadStream, kUploadStream, kDownloadStream, kDiskWriteStream, kDiskReadStream}));
  for (const int hop : {0, 1, 2, 3})
    EXPECT_EQ(lowered.transfers[hop].to.storage, lowered.transfers[hop + 1].from.storage);
  EXPECT_EQ(lowered.transfers[1].to.storage, lowered.operands[0].storage);
  EXPECT_EQ(lowered.transfers[3].to.storage, lowered.homes[state]);
}

TEST(Lowering, ACopyServesNeighbouringBlocksOrAllIfItIsRetained) {
  Sketch sketch;
  const BufferId weight = sketch.buffer(BufferKind::kWeight, Space::kHost);
  for (const int visit : {0, 1, 3}) sketch.task(visit, {{weight, Access::kRead}});
  EXPECT_EQ(copies(sketch.lowered()), "0^ 2^");
  sketch.program.buffers[weight].retained = true;
  EXPECT_EQ(copies(sketch.lowered()), "0^");
  sketch.program.buffers[weight].home = Space::kDevice;
  EXPECT_EQ(copies(sketch.lowered()), "");
}

TEST(Lowering, AnOffloadedActivationLeavesOnceAndIsNotSentBackWhenItDies) {
  Sketch sketch;
  const BufferId x = sketch.buffer(BufferKind::kActivation, Space::kHost);
  sketch.task(0, {{x, Access::kWrite}});
  sketch.task(0, {{x, Access::kRead}});
  sketch.task(5, {{x, Access::kUpdate}});
  EXPECT_EQ(copies(sketch.lowered()), "0v 2^");
}

TEST(Lowering, AHostTaskBorrowsJustItsRangeOfADeviceBuffer) {
  Sketch sketch;
  Task& task = sketch.task(0, {{sketch.buffer(BufferKind::kWeight, Space::kDevice, 4), Access::kUpdate}});
  task.site = Space::kHost;
  task.operands[0].offset = 2 * kUnit;
  task.operands[0].bytes = kUnit;
  const Lowered lowered = sketch.lowered();
  ASSERT_EQ(copies(lowered), "0v' 0^'");
  EXPECT_EQ(lowered.address(lowered.transfers[0].from), 2 * kUnit);
  EXPECT_EQ(lowered.space_bytes, (ByTier<int64_t>{4 * kUnit, kUnit, 0}));
  EXPECT_EQ(seconds(lowered), 1 + 4 + 1);
}

TEST(Lowering, CarriedStateComesUpAtTheEndOfTheStepBefore) {
  Sketch sketch;
  const BufferId state = sketch.buffer(BufferKind::kState, Space::kHost);
  sketch.task(0, {{state, Access::kUpdate}});
  for (int visit = 1; visit < 5; ++visit) sketch.task(visit, {{sketch.buffer(BufferKind::kWorkspace), Access::kWrite}});
  EXPECT_EQ(copies(sketch.lowered(2)), "0^ 0v");
  sketch.program.buffers[state].carried = true;
  EXPECT_EQ(copies(sketch.lowered(2)), "0v 4^'");
}

TEST(Packing, ShortLivedBuffersTakeTheRoomOfDeadOnes) {
  Sketch sketch;
  BufferId last = sketch.buffer(BufferKind::kWeight, Space::kDevice, 10);
  for (const int64_t units : {3, 2, 3, 2, 1}) {
    const BufferId next = sketch.buffer(BufferKind::kActivation, Space::kDevice, units);
    sketch.task(0, {{last, Access::kRead}, {next, Access::kWrite}});
    last = next;
  }
  EXPECT_EQ(device_units(sketch.lowered()), 10 + 5);
}

// Each layer's update reads the gradient of the step before, just before that layer's forward pass.
TEST(Packing, GradientsTakeThePlaceOfActivations) {
  constexpr int kLayers = 6;
  Sketch sketch;
  std::vector<std::pair<BufferId, BufferId>> layers;
  for (int layer = 0; layer < kLayers; ++layer) {
    const auto [x, gradient] =
        layers.emplace_back(sketch.buffer(BufferKind::kActivation), sketch.buffer(BufferKind::kGradient));
    sketch.program.buffers[gradient].outlasts_step = true;
    sketch.task(layer, {{gradient, Access::kRead}}).phases = kUpdatePhase;
    sketch.task(layer, {{x, Access::kWrite}});
  }
  for (int layer = kLayers - 1; layer >= 0; --layer) {
    sketch.task(2 * kLayers - layer, {{layers[layer].first, Access::kRead}, {layers[layer].second, Access::kWrite}});
  }
  EXPECT_EQ(device_units(sketch.lowered(2 * kLayers)), kLayers + 1);
}

TEST(Prefetch, HidesEveryUploadButTheFirstForOneMoreBuffer) {
  Sketch sketch;
  for (int layer = 0; layer < 5; ++layer) {
    sketch.task(layer, {{sketch.buffer(BufferKind::kWeight, Space::kHost), Access::kRead}});
  }
  EXPECT_EQ(device_units(sketch.lowered(0, 0)), 1);
  EXPECT_EQ(seconds(sketch.lowered(0, 0)), 5 * (1 + 4));
  for (const int prefetch : {1, 100}) {  // More than is of use takes no more memory.
    EXPECT_EQ(device_units(sketch.lowered(0, prefetch)), 2);
    EXPECT_EQ(seconds(sketch.lowered(0, prefetch)), 1 + 5 * 4);
  }
}

struct Item {
  StreamId stream;
  double seconds;
  std::vector<int> after;
  double memory_share = 1;
};

Simulation simulated(const std::vector<Item>& items) {
  WorkGraph graph;
  for (const Item& item : items) {
    const auto first = static_cast<int>(graph.dependencies.size());
    graph.dependencies.insert(graph.dependencies.end(), item.after.begin(), item.after.end());
    graph.work.push_back({item.stream, 0, item.seconds, first, static_cast<int>(graph.dependencies.size())});
    graph.work.back().memory_share = item.memory_share;
  }
  return simulate(graph, kRates);
}

TEST(Simulator, StreamsOverlapAndTasksKeepTheirOrder) {
  const Simulation run =
      simulated({{kUploadStream, 2}, {kComputeStream, 3, {0}}, {kComputeStream, 1}, {kDownloadStream, 4, {1}}});
  EXPECT_EQ(run.spans[2].start, 5);
  EXPECT_EQ(run.seconds, 9);
}

TEST(Simulator, TheTwoDirectionsSlowEachOtherOnlyWhileBothRun) {
  const Simulation run = simulated({{kUploadStream, 1}, {kDownloadStream, 3}, {kComputeStream, 3}});
  EXPECT_EQ(run.spans[0].end, 2);
  EXPECT_EQ(run.spans[1].end, 2 + 2);
  EXPECT_EQ(run.spans[2].end, 3);
}

TEST(Simulator, TheCpuAndTheLinkShareTheHostsMemory) {
  const Simulation run = simulated({{kUploadStream, 1}, {kDownloadStream, 1}, {kHostStream, 5}});
  EXPECT_EQ(run.spans[0].end, 4);
  EXPECT_EQ(run.seconds, 4 + 3);
}

TEST(Simulator, AnUpdateThatItsArithmeticBoundsSlowsTheLinkLess) {
  const auto copies_end = [](double share) {
    return simulated({{kUploadStream, 1}, {kDownloadStream, 1}, {kHostStream, 5, {}, share}}).spans[0].end;
  };
  EXPECT_EQ(copies_end(0), 2);
  EXPECT_DOUBLE_EQ(copies_end(0.5), 8.0 / 3);
}

TEST(Simulator, TheMostUrgentCopyGoesFirst) {
  const Simulation run =
      simulated({{kUploadStream, 3}, {kUploadStream, 1}, {kComputeStream, 5, {1}}, {kComputeStream, 1, {0}}});
  EXPECT_EQ(run.order.front(), 1);
  EXPECT_EQ(run.seconds, 1 + 5 + 1);
}

TEST(Shares, PassOverWhatIsTooLarge) {
  const std::vector<int64_t> sizes = {10, 70, 10, 10};
  const std::vector<int> order = {3, 2, 1, 0};
  EXPECT_EQ(take_share(sizes, order, 0), (std::vector{false, false, false, false}));
  EXPECT_EQ(take_share(sizes, order, 0.3), (std::vector{true, false, true, true}));
  EXPECT_EQ(take_share(sizes, order, 0.8), (std::vector{false, true, true, true}));
  EXPECT_EQ(take_share(sizes, order, 1), (std::vector{true, true, true, true}));
}

}  // namespace
}  // namespace spillway

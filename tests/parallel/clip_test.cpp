#include "optim/update/clip.h"

#include <algorithm>
#include <cmath>

#include "tests/parallel/layouts.h"

namespace spillway::test {
namespace {

// Four tensors, of which the first two are sharded by rows. Bit i of `on_device` says where tensor i is.
void expect_clipped(World& world, Device& device, Device& host, DType type, unsigned on_device, double p, double most) {
  const std::vector<Table> tables = {random_table(6, 5, type, 1), random_table(1, 70, type, 2, 3),
                                     random_table(3, 3, type, 3, 2), random_table(1, 17, type, 4)};
  double norm = 0;
  for (const Table& table : tables) {
    for (const double g : table.values) norm = std::isinf(p) ? std::max(norm, std::abs(g)) : norm + pow(std::abs(g), p);
  }
  if (!std::isinf(p)) norm = std::pow(norm, 1 / p);

  std::vector<ClippedTensor> tensors;
  std::vector<Table> expected;
  for (size_t i = 0; i < tables.size(); ++i) {
    const bool sharded = i < 2;
    const int64_t first = sharded ? tables[i].rows * world.rank() / world.size() : 0;
    const int64_t end = sharded ? tables[i].rows * (world.rank() + 1) / world.size() : tables[i].rows;
    const Table& mine = expected.emplace_back(tables[i].block(first, end - first, 0, tables[i].cols));
    const Space space = (on_device >> i & 1) != 0 ? Space::kDevice : Space::kHost;
    const Matrix values = end > first ? (space == Space::kDevice ? device : host).upload(mine, type) : Matrix{};
    tensors.push_back({values, space, sharded});
  }
  EXPECT_NEAR(clip_grad_norm(world, &device.backend(), tensors, most, p) / norm, 1, 1e-6);
  for (size_t i = 0; i < tensors.size(); ++i) {
    if (!tensors[i].values) continue;
    for (double& g : expected[i].values) g *= std::min(1.0, most / (norm + 1e-6));
    const Table actual = (tensors[i].space == Space::kDevice ? device : host).download(tensors[i].values);
    EXPECT_EQ(mismatch(actual, expected[i], {.relative = std::max(1e-6, roundoff(type))}), "") << "tensor " << i;
  }
}

class Clipping : public RanksTest {};
ON_EACH_BACKEND(Clipping);

TEST_P(Clipping, FollowsTheDefinitionWhereverTheTensorsAre) {
  for (const int ranks : {1, 2}) {
    run_on(ranks, [&](World& world) {
      Device host("cpu");
      for (const double p : {1.0F, 2.0F, 3.0F, INFINITY}) {
        for (const unsigned on_device : {0b0000, 0b1111, 0b0110}) {
          SCOPED_TRACE(fmt::format("p {}, on the device {:04b}", p, on_device));
          expect_clipped(world, device(), host, DType::kFp32, on_device, p, 1);
        }
      }
      expect_clipped(world, device(), host, DType::kBf16, 0b1001, 2, 1);
      expect_clipped(world, device(), host, DType::kFp32, 0b1001, 2, 1000);

      // What is wrong on one rank reaches all.
      const bool last = world.rank() == ranks - 1;
      std::vector<float> values = {3, last ? INFINITY : 4};
      ClippedTensor tensor{{reinterpret_cast<std::byte*>(values.data()), DType::kFp32, 1, 2}, Space::kHost, true};
      EXPECT_FALSE(std::isfinite(clip_grad_norm(world, nullptr, {&tensor, 1}, 1)));
      EXPECT_EQ(values[0], 3);
      EXPECT_THROW(clip_grad_norm(world, nullptr, {&tensor, 1}, 1, 0.5), Refusal);
      if (last) tensor.space = Space::kDevice;
      EXPECT_THROW(clip_grad_norm(world, nullptr, {&tensor, 1}, 1), Refusal);
    });
  }
}

TEST_P(Clipping, ReachesTheEndOfALargeTensor) {
  const Table ones(1000, 1000, 1);
  const ClippedTensor tensor{device().upload(ones, DType::kFp32), Space::kDevice};
  EXPECT_EQ(clip_grad_norm(*make_lone_world(), &device().backend(), {&tensor, 1}, 250), 1000);
  EXPECT_EQ(mismatch(device().download(tensor.values), Table(1000, 1000, 0.25), {1e-6}), "");
}

}  // namespace
}  // namespace spillway::test

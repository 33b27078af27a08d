#include <gtest/gtest.h>

#include "placement/cost/cards.h"
#include "placement/cost/rank_share.h"
#include "runtime/base/units.h"

namespace spillway {
namespace {

TEST(Cards, EachIsAnEstimateWithinItsMemoryAndItsPeak) {
  for (const auto& [name, gib, peak] : {std::tuple("a100", 80, 312e12),
                                        {"gh200", 96, 989e12},
                                        {"spark", 120, 125e12},
                                        {"h200", 141, 989e12},
                                        {"b200", 180, 2250e12},
                                        {"l40s", 48, 362e12},
                                        {"rtx3090", 24, 71e12},
                                        {"rtx4090", 24, 165e12},
                                        {"rtx5090", 32, 210e12},
                                        {"rtxpro6000", 96, 504e12}}) {
    SCOPED_TRACE(name);
    const Machine machine = machine_named(name).value_or(Machine{});
    EXPECT_TRUE(machine.estimated && machine.has_gpu);
    EXPECT_LT(machine.device_bytes, gib * kGiB);
    EXPECT_GT(machine.device_bytes, gib * kGiB / 10 * 9);
    const double reached = machine.name.find("GeForce") != std::string::npos ? 0.955 : (peak == 312e12 ? 0.765 : 0.71);
    EXPECT_NEAR(machine.rates.product_flops / peak, reached, 0.01);
    EXPECT_GT(machine.rates.near_rank_bytes, 0);
  }
  EXPECT_FALSE(machine_named("h100").value_or(Machine{.estimated = true}).estimated);
  EXPECT_FALSE(machine_named("rtx"));
}

TEST(Cards, EachGetsTheKernelsOfItsGeneration) {
  for (const auto& [name, capability] : {std::pair("a100", 80),
                                         {"h200", 90},
                                         {"gh200", 90},
                                         {"spark", 121},
                                         {"b200", 100},
                                         {"l40s", 89},
                                         {"rtx3090", 86},
                                         {"rtx4090", 89},
                                         {"rtx5090", 120},
                                         {"rtxpro6000", 120}}) {
    EXPECT_EQ(machine_named(name).value_or(Machine{}).abilities().compute_capability, capability) << name;
  }
}

TEST(RankShare, RanksTogetherHaveNoMoreThanTheHost) {
  const Machine whole = reference_machine();
  const double bandwidth = 87e9 + 2 * 20e9;
  for (const int ranks : {1, 2, 8}) {
    const Machine share = rank_share(whole, ranks);
    const Rates& rates = share.rates;
    EXPECT_EQ(share.host_bytes * ranks, whole.host_bytes);
    EXPECT_EQ(rates.host_update_bytes * ranks, whole.rates.host_update_bytes);
    EXPECT_EQ(rates.host_coded_elements * ranks, whole.rates.host_coded_elements);
    EXPECT_DOUBLE_EQ((rates.contended_update_bytes + 2 * rates.contended_duplex_bytes) * ranks, bandwidth);
    EXPECT_EQ(rates.upload_bytes, ranks < 8 ? whole.rates.upload_bytes : bandwidth / ranks);
    EXPECT_LE(2 * rates.duplex_bytes * ranks, bandwidth);
    EXPECT_EQ(share.device_bytes, whole.device_bytes);
    EXPECT_EQ(rates.product_flops, whole.rates.product_flops);
  }
}

TEST(RankShare, WithoutAGpuTheDeviceIsSharedToo) {
  const Machine share = rank_share(cpu_machine(8, 16 * kGiB), 4);
  EXPECT_EQ(share.device_bytes, 4 * kGiB);
  EXPECT_EQ(share.rates.product_flops, cpu_machine(2, 4 * kGiB).rates.product_flops);
}

}  // namespace
}  // namespace spillway

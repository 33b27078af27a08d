// Which kernels each card gets, and what they cost. None of it needs a GPU.

#include <gtest/gtest.h>

#include "runtime/graph/autodiff.h"
#include "runtime/ops/attention_path.h"
#include "runtime/ops/expert_path.h"
#include "tests/support/decoder.h"

namespace spillway::test {
namespace {

using enum ops::AttentionPath;

constexpr TaskShape kTask{.extent = {8192, 2048}};

std::shared_ptr<const Op> op_named(std::string_view name, const GraphOptions& options) {
  DecoderConfig config{64, 64, 64, 1, 32, 8, 128};
  config.rope_frequencies.assign(64, 1);
  config.experts = {.count = 16, .top_k = 2, .intermediate = 32};
  config.experts.layers = {0};
  const TrainingGraph graph = differentiate(decoder_graph(config, options));
  for (const std::vector<Node>* nodes : {&graph.model.nodes(), &graph.backward}) {
    for (const Node& node : *nodes) {
      if (node.op->name() == name) return node.op;
    }
  }
  fail("the decoder has no {}", name);
}

TEST(Abilities, FollowFromACardsName) {
  for (const auto& [name, expected] : {std::pair("NVIDIA H100 80GB HBM3", 90),
                                       {"NVIDIA GH200 480GB", 90},
                                       {"NVIDIA A100-SXM4-80GB", 80},
                                       {"NVIDIA GeForce RTX 3090", 86},
                                       {"NVIDIA GeForce RTX 4090", 89},
                                       {"NVIDIA RTX 5000 Ada Generation", 89},
                                       {"NVIDIA L40S", 89},
                                       {"NVIDIA B200", 100},
                                       {"NVIDIA GeForce RTX 5090", 120},
                                       {"a card of the future", 80}}) {
    EXPECT_EQ(abilities_by_name(name).compute_capability, expected) << name;
  }
}

TEST(Abilities, OfUnlikeCardsAreThoseThatAllHave) {
  const auto common = [](int a, int b) {
    return common_abilities(std::array{usual_abilities(a), usual_abilities(b)}).compute_capability;
  };
  EXPECT_EQ(common(90, 90), 90);
  EXPECT_EQ(common(89, 86), 86);
  EXPECT_EQ(common(90, 120), 80);
  EXPECT_EQ(common_abilities(std::array<Abilities, 2>{}), Abilities{});
  EXPECT_EQ(common_abilities(std::array{usual_abilities(90), Abilities{90, 0, true}}).cudnn_version, 0);
}

TEST(Abilities, ACardCanPoseAsOneWhoseKernelsItRuns) {
  EXPECT_EQ(posing_as(usual_abilities(90), "8.6"), usual_abilities(86));
  EXPECT_EQ(posing_as(usual_abilities(90), "12.0"), usual_abilities(120));
  EXPECT_THROW(posing_as(usual_abilities(86), "9.0"), Refusal);
  for (const char* text : {"86", "8", "8.", "8.66", "7.5", "-8.0", "8.x", "sm_86", "99999999999.0"}) {
    EXPECT_THROW(posing_as(usual_abilities(90), text), Refusal) << text;
  }
}

TEST(Paths, TheCpuHasNoSlowPath) {
  for (const char* name : {"attention", "experts' linear"}) {
    EXPECT_EQ(op_named(name, {})->slow_path(), "");
    EXPECT_EQ(op_named(name, {})->cost(kTask).more_launches, 0);
  }
}

TEST(Paths, PlainAttentionOnAGpuIsNamedAndPriced) {
  const auto fused = op_named("attention", {.type = DType::kBf16, .device = usual_abilities(90)});
  const auto plain = op_named("attention", {.type = DType::kFp32, .device = usual_abilities(90)});
  EXPECT_EQ(fused->slow_path(), "");
  EXPECT_EQ(plain->slow_path(), "attention is not fused, since no fused kernel takes fp32");
  EXPECT_EQ(plain->cost(kTask).attention_flops, fused->cost(kTask).attention_flops);
  EXPECT_GT(plain->cost(kTask).bytes, 10 * fused->cost(kTask).bytes);
  EXPECT_GT(plain->cost(kTask).more_launches, 100);
}

TEST(Paths, EachFusedAttentionHasItsOwnPriceAndWorkspace) {
  const auto on = [](int card) {
    return op_named("attention gradient", {.type = DType::kBf16, .device = usual_abilities(card)});
  };
  EXPECT_EQ(on(100)->cost(kTask).attention_slowdown, 1);
  EXPECT_GT(on(100)->workspace_bytes(kTask), 8192 * 32 * 128 * 4);
  EXPECT_GT(on(80)->cost(kTask).attention_slowdown, on(90)->cost(kTask).attention_slowdown);
  for (const int card : {80, 90}) {
    EXPECT_LT(on(card)->cost(kTask).bytes, on(100)->cost(kTask).bytes);
    EXPECT_EQ(on(card)->workspace_bytes(kTask), 8192 * 32 * 8);
    EXPECT_EQ(on(card)->slow_path(), "");
  }
}

TEST(Paths, AttentionIsPricedByTheTypicalRowAndHasRoomForTheLongest) {
  const auto op = op_named("attention gradient", {.type = DType::kBf16, .device = usual_abilities(90)});
  const TaskShape full{.extent = {16384, 16384}};
  const TaskShape chats{.extent = {16384, 16384, {.typical_row = 1024}}};
  EXPECT_EQ(op->cost(chats).attention_flops, op->cost(full).attention_flops / 16);
  EXPECT_EQ(op->workspace_bytes(chats), op->workspace_bytes(full));
}

TEST(Paths, AttentionsWorkspaceGrowsNoFasterThanTheRow) {
  for (const int card : {80, 90, 100}) {
    const auto op = op_named("attention gradient", {.type = DType::kBf16, .device = usual_abilities(card)});
    for (const int64_t row : {131072, 524288}) {
      EXPECT_LT(op->workspace_bytes({.extent = {row, row}}), row * 6144 * 2) << card;  // The size of qkv.
    }
  }
}

TEST(Paths, HopperLeavesOnlyLongRowsToCudnn) {
  const auto path = [](int64_t row, bool packed, int window = 0, int card = 90) {
    return ops::path_for_rows(kCudnn, usual_abilities(card), {32, 8, 128, window}, row, packed);
  };
  EXPECT_EQ(path(900, true), kHopper);
  EXPECT_EQ(path(2048, false), kHopper);
  EXPECT_EQ(path(32768, false), kCudnn);
  EXPECT_EQ(path(32768, true), kCudnn);
  EXPECT_EQ(path(32768, false, 128), kHopper);
  EXPECT_EQ(path(900, true, 0, 100), kCudnn);
}

TEST(Paths, ExpertsThatRunApartAreNamedAndPriced) {
  GraphOptions options{.type = DType::kBf16, .device = usual_abilities(90)};
  EXPECT_EQ(op_named("experts' linear", options)->slow_path(), "");
  EXPECT_EQ(op_named("experts' weight gradient", options)->cost(kTask).more_launches, 0);
  options.is_frozen = [](const std::string& name) { return name.find("experts.2.up_proj") != std::string::npos; };
  EXPECT_EQ(op_named("experts' linear", options)->slow_path(),
            "experts take a product each, since only part of an expert is frozen");
  options.is_frozen = nullptr;
  options.type = DType::kFp32;
  EXPECT_EQ(op_named("experts' linear", options)->slow_path(),
            "experts take a product each, since no grouped product takes fp32");
  for (const char* name : {"experts' linear", "experts' input gradient", "experts' weight gradient"}) {
    EXPECT_GT(op_named(name, options)->cost(kTask).more_launches, 16) << name;
  }
}

TEST(Paths, SmallExpertsAreGrouped) {
  using ops::ExpertPath;
  const auto path = [](const Abilities& device, DType type = DType::kBf16, int64_t rows = 1536) {
    return ops::choose_experts(device, type, rows, 2048).path;
  };
  EXPECT_EQ(path(usual_abilities(90)), ExpertPath::kHopper);
  for (const int card : {80, 86, 89, 120}) EXPECT_EQ(path(usual_abilities(card)), ExpertPath::kPortable) << card;
  EXPECT_EQ(path(usual_abilities(90), DType::kFp16), ExpertPath::kApart);
  EXPECT_EQ(path(usual_abilities(86), DType::kFp16), ExpertPath::kPortable);
  EXPECT_EQ(path(usual_abilities(100)), ExpertPath::kPortable);
  EXPECT_GT(ops::choose_experts(usual_abilities(100), DType::kBf16, 1536, 2048).bytes_a_flop, 0);
  EXPECT_EQ(path(usual_abilities(100), DType::kBf16, 4096), ExpertPath::kApart);
  EXPECT_EQ(path({90, 91400, false}), ExpertPath::kApart);
  EXPECT_EQ(path(usual_abilities(90), DType::kBf16, 1532), ExpertPath::kApart);
  EXPECT_EQ(path(usual_abilities(90), DType::kBf16, 4), ExpertPath::kHopper);
  EXPECT_EQ(path(usual_abilities(90), DType::kBf16, 28672), ExpertPath::kApart);
  EXPECT_EQ(path({}), ExpertPath::kApart);
}

TEST(Paths, EveryCardFusesAttentionAndCudnnOnlyWhereItTakesPackedRows) {
  const auto choice = [](const Abilities& device, bool deterministic = false, int head_size = 128) {
    return ops::choose_attention(device, deterministic, {32, 8, head_size}, DType::kBf16);
  };
  for (const int card : {90, 100}) EXPECT_EQ(choice(usual_abilities(card)).path, kCudnn) << card;
  for (const int card : {80, 86, 89, 120}) {
    EXPECT_EQ(choice(usual_abilities(card)).path, kPortable) << card;
    EXPECT_EQ(choice({card, 0, false}).why_slow, "") << card;
  }
  EXPECT_EQ(choice({90, 0, true}).path, kHopper);
  EXPECT_NE(choice({90, 0, true}).why_slow.find("NVRTC"), std::string::npos);
  EXPECT_EQ(choice({100, 90500, true}).path, kPortable);
  EXPECT_EQ(choice(usual_abilities(90), true).path, kHopper);
  EXPECT_EQ(choice(usual_abilities(90), false, 256).path, kHopper);
  EXPECT_EQ(choice(usual_abilities(86), false, 256).path, kPortable);
  EXPECT_EQ(choice(usual_abilities(90), false, 512).path, kHopper);
  for (const int size : {72, 504}) EXPECT_EQ(choice(usual_abilities(90), false, size).path, kPortable) << size;
  for (const int size : {60, 520}) EXPECT_EQ(choice(usual_abilities(90), false, size).path, kPlain) << size;
}

}  // namespace
}  // namespace spillway::test

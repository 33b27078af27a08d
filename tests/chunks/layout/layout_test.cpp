#include "chunks/layout/layout.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>

#include "chunks/layout/chunk_size.h"
#include "chunks/state/random_weights.h"
#include "chunks/state/state_format.h"
#include "runtime/base/error.h"

namespace spillway {
namespace {

using Sizes = std::vector<int64_t>;

// Two layers of width 128, 1,024 positions, and a tied vocabulary of 50,258.
Sizes gpt2_sizes() {
  constexpr int64_t kWidth = 128;
  Sizes sizes = {50258 * kWidth, 1024 * kWidth};
  for (int layer = 0; layer < 2; ++layer) {
    sizes.insert(sizes.end(), {kWidth, kWidth, kWidth * 3 * kWidth, 3 * kWidth, kWidth * kWidth, kWidth});
    sizes.insert(sizes.end(), {kWidth, kWidth, kWidth * 4 * kWidth, 4 * kWidth, 4 * kWidth * kWidth, kWidth});
  }
  sizes.insert(sizes.end(), {kWidth, kWidth});
  return sizes;
}

TEST(ChunkSearch, LeavesOutTheEmbeddingAndFitsTheRestOfASmallGpt2) {
  const ChunkSize found = search_chunk_size(gpt2_sizes(), {.range = 1 << 20, .interval = 128, .minimum = 0});
  EXPECT_EQ(found.elements, 527872);
  EXPECT_EQ(found.waste, 0);
}

TEST(ChunkSearch, TakesTheFirstSizeWithTheLeastWasteInItsRange) {
  const Sizes sizes = {6, 4, 7, 3};
  EXPECT_EQ(search_chunk_size(sizes, {.range = 100, .interval = 1}).elements, 10);
  EXPECT_EQ(search_chunk_size(sizes, {.range = 2, .interval = 1}).elements, 7);
  EXPECT_EQ(search_chunk_size(sizes, {.range = 100, .interval = 4}).elements, 20);
  EXPECT_EQ(search_chunk_size(sizes, {.range = 9, .interval = 1, .minimum = 11}).elements, 20);
  const ChunkSize shared = search_chunk_size(sizes, {.range = 100, .interval = 1, .group_size = 4});
  EXPECT_EQ(shared.elements, 12);
  EXPECT_EQ(shared.waste, 4);
}

TEST(ChunkSearch, ALargerTensorWastesNothingItself) {
  EXPECT_EQ(chunk_waste(Sizes{3, 50, 8, 2}, 10), 7);
  EXPECT_EQ(chunk_waste(Sizes{6, 6, 6}, 10), 12);
}

TEST(ChunkSearch, RefusesWhatItCannotSearch) {
  EXPECT_THROW(search_chunk_size({}, {}), Refusal);
  EXPECT_THROW(search_chunk_size(Sizes{1}, {.interval = 0}), Refusal);
  EXPECT_THROW(search_chunk_size(Sizes{1}, {.range = -1}), Refusal);
  EXPECT_THROW(search_chunk_size(Sizes{1}, {.range = int64_t{1} << 40, .interval = 1}), Refusal);
}

// A negative size stands for a frozen tensor.
std::vector<Parameter> parameters_of(const Sizes& sizes) {
  std::vector<Parameter> parameters;
  for (const int64_t size : sizes) {
    parameters.push_back({.parts = {{std::to_string(parameters.size()), {std::abs(size)}}},
                          .rows = 1,
                          .cols = std::abs(size),
                          .trainable = size > 0});
  }
  return parameters;
}

TEST(ChunkLayout, PacksInOrderAndKeepsFrozenTensorsApart) {
  const ChunkLayout layout(parameters_of({300, -10, 700, 1, 5000, -990, 2}), 1000);
  std::vector<std::vector<int>> members;
  Sizes elements;
  for (const Chunk& chunk : layout.chunks) {
    members.push_back(chunk.parameters);
    elements.push_back(chunk.elements);
    EXPECT_EQ(chunk.first_slice < chunk.end_slice, chunk.trainable);
  }
  EXPECT_EQ(members, (decltype(members){{0, 2}, {1, 5}, {3}, {4}, {6}}));
  EXPECT_EQ(elements, (Sizes{512 + 768, 256 + 1024, 256, 5120, 256}));
  EXPECT_EQ(layout.places[2].offset, 512);
  EXPECT_THROW(ChunkLayout(parameters_of({1}), 0), Refusal);
}

TEST(ChunkLayout, SlicesCoverEachTrainableElementOnceFromTheStartOfABlock) {
  Sizes sizes = gpt2_sizes();
  sizes.insert(sizes.end(), {-77, 1, 255, 257, (int64_t{1} << 31) + 5});
  for (const int64_t chunk_size : {100000, 527872, 1 << 30}) {
    const ChunkLayout layout(parameters_of(sizes), chunk_size);
    Sizes covered(sizes.size());
    EXPECT_LE(layout.slices.size(), 2048 + layout.chunks.size()) << "however small the chunks, planning stays quick";
    for (const Slice& slice : layout.slices) {
      EXPECT_LE(slice.elements, chunk_size > 1 << 24 ? 1 << 24 : 1'060'000);  // A 2,048th of all.
      for (const Segment& segment : slice.segments) {
        ASSERT_EQ(segment.first, covered[segment.parameter]);
        ASSERT_EQ(segment.offset % kBlockElements, 0);
        ASSERT_LE(segment.offset + round_up(segment.count, kBlockElements), slice.elements);
        ASSERT_EQ(slice.offset + segment.offset, layout.places[segment.parameter].offset + segment.first);
        covered[segment.parameter] += segment.count;
      }
    }
    for (size_t i = 0; i < sizes.size(); ++i) EXPECT_EQ(covered[i], std::max<int64_t>(sizes[i], 0));
  }
}

TEST(ChunkLayout, SlicesOfASmallModelAreNoLongerThanAChunk) {
  for (const int64_t chunk_size : {100000, 527872}) {
    const ChunkLayout layout(parameters_of(gpt2_sizes()), chunk_size);
    ASSERT_FALSE(layout.slices.empty());
    for (const Slice& slice : layout.slices) EXPECT_LE(slice.elements, round_up(chunk_size, kBlockElements));
  }
}

TEST(StatePlanes, Bf16WithAdamWTakesTwelveBytesAParameter) {
  const auto bytes = [](const StateFormat& format) {
    return StatePlanes(format, 512).bytes + 512 * size_of(format.weights);
  };
  EXPECT_EQ(bytes({DType::kBf16}), 12 * 512);
  EXPECT_EQ(bytes({DType::kFp32}), 12 * 512);
  EXPECT_EQ(bytes({DType::kFp16}), 14 * 512);
  EXPECT_EQ(bytes({DType::kBf16, DType::kBf16, false, Moments::kInt8}), 4 * 512 + 2 * 2 * 2);
  EXPECT_EQ(bytes({DType::kBf16, DType::kBf16, false, Moments::kNone}), 2 * 512);
}

std::vector<float> drawn(const RandomWeights& weights, const std::string& name, int64_t first, size_t count) {
  std::vector<float> values(count, NAN);
  weights.read(name, first, values);
  return values;
}

TEST(RandomWeights, AreNormalWithTheInitializersMeanAndDeviation) {
  constexpr int kCount = 1 << 18;
  const RandomWeights weights(std::vector<Parameter>{{{{"a", {512, 512}}}, 512, 512, {1, 0.02F}}}, 3);
  std::array<double, 5> moments{};
  double neighbours = 0;
  double last = 0;
  for (const float value : drawn(weights, "a", 0, kCount)) {
    const double z = (value - 1.0) / 0.02;
    for (int power = 1; power <= 4; ++power) moments[power] += std::pow(z, power) / kCount;
    neighbours += z * std::exchange(last, z) / kCount;
  }
  // Each bound is about five standard errors.
  EXPECT_NEAR(moments[1], 0, 0.01);
  EXPECT_NEAR(moments[2], 1, 0.014);
  EXPECT_NEAR(moments[3], 0, 0.04);
  EXPECT_NEAR(moments[4], 3, 0.1);
  EXPECT_NEAR(neighbours, 0, 0.01);
}

TEST(RandomWeights, DependOnlyOnTheSeedTheNameAndTheIndex) {
  const Initializer initializer{0, 1, 2};
  const std::vector<Parameter> fused = {{{{"ab", {4, 5}}, {"ba", {4, 5}}}, 8, 5, initializer}};
  const RandomWeights weights(fused, 1);
  const std::vector<float> all = drawn(weights, "ba", 0, 20);
  EXPECT_EQ(drawn(RandomWeights(std::vector<Parameter>{{{{"ba", {4, 5}}}, 4, 5, initializer}}, 1), "ba", 0, 20), all);
  EXPECT_NE(drawn(weights, "ab", 0, 20), all);
  EXPECT_NE(drawn(RandomWeights(fused, 2), "ba", 0, 20), all);
  EXPECT_NE(drawn(weights, "ba", int64_t{1} << 34, 4), drawn(weights, "ba", 0, 4));
  for (int first = 0; first < 18; ++first) {
    EXPECT_EQ(drawn(weights, "ba", first, 3), std::vector(all.begin() + first, all.begin() + first + 3));
    EXPECT_EQ(all[first] == 0, first / 5 == 2) << "only the padding row is zero";
  }
}

TEST(ChunkLayout, AChunkHasOneEncodingAndIsMeasuredInItsBytes) {
  std::vector<Parameter> parameters = parameters_of({-512, -256, -1024});
  const Encoding four_bits{DType::kBf16, Codes::kNf4};
  parameters[0].encoding = parameters[2].encoding = four_bits;
  parameters[1].encoding = Encoding::plain(DType::kBf16);
  const ChunkLayout layout(parameters, 4096);
  ASSERT_EQ(layout.chunks.size(), 2U);
  EXPECT_EQ(layout.chunks[0].parameters, (std::vector{0, 2}));
  EXPECT_EQ(layout.chunks[0].weight_bytes(), 1536 / 2 + 1536 / 64 * 4);
  EXPECT_EQ(layout.chunks[1].weight_bytes(), 512);
}

}  // namespace
}  // namespace spillway

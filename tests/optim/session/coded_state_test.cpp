#include <gtest/gtest.h>

#include "runtime/base/quantise.h"
#include "tests/support/training.h"

namespace spillway::test {
namespace {

// The gate and the up projection together are longer than the window through which they are loaded.
TEST(CodedState, AnyRunReadsBackAsItsCodesSay) {
  constexpr int64_t kElements = int64_t{64} * 140001;
  const std::string up = "model.layers.0.mlp.up_proj.weight";
  for (const Codes codes : {Codes::kFp8, Codes::kMxfp4}) {
    Recipe recipe;
    recipe.config.layers = 1;
    recipe.config.hidden = 64;
    recipe.config.intermediate = kElements / 64;
    recipe.step = {.batch = 1, .sequence_length = 2, .chunk_size = 1500};
    recipe.graph.is_frozen = [](const std::string& name) { return name.find(".mlp.") != std::string::npos; };
    recipe.graph.codes_of = [&](const std::string& /*name*/) { return codes; };
    Training training(recipe);

    Tensors given = {{up, std::vector<float>(kElements)}};
    uint32_t index = 0;
    for (float& value : given[up]) value = static_cast<float>(RandomKey{1}.bits(index++) % 1000);
    std::vector<float> before(100);
    const std::string gate = "model.layers.0.mlp.gate_proj.weight";
    training->state().read(Field::kWeight, gate, kElements - 100, before);
    const TensorsSource source(given);
    training->state().load(Field::kWeight, source, [&](const std::string& name) { return name == up; });

    std::vector<float> after(before.size());
    training->state().read(Field::kWeight, gate, kElements - 100, after);
    EXPECT_EQ(after, before) << "its neighbour in the block was not asked for";
    for (const int64_t first : {int64_t{0}, int64_t{301}, (int64_t{1} << 24) - kElements - 777, kElements - 70000}) {
      std::vector<float> got(70000);
      std::vector<float> expected(got.size());
      training->state().read(Field::kWeight, up, first, got);
      dequantise_from({DType::kFp32, codes}, first, expected,
                      [&](int64_t start, const CodeRun& run) { source.read_codes(up, start, run); });
      EXPECT_TRUE(got == expected) << name_of(codes) << " from " << first;
    }
  }
}

}  // namespace
}  // namespace spillway::test

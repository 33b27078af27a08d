#include "tests/support/backend_test.h"
#include "tests/support/training.h"

namespace spillway::test {
namespace {

using CodedWeights = BackendTest;
ON_EACH_BACKEND(CodedWeights);

// So few tokens meet so many weights that the MLPs' are decoded in several pieces. Only the norms are trained.
Recipe frozen_projections(const std::string& backend) {
  Recipe recipe{.backend = backend};
  recipe.config.hidden = 128;
  recipe.config.intermediate = 1600;
  recipe.config.head_size = 16;
  recipe.config.rope_frequencies.assign(8, 0.1F);
  recipe.config.init_deviation = 0.05F;
  recipe.config.experts = {.count = 7, .top_k = 2, .intermediate = 512, .layers = {1}};
  recipe.step = {.batch = 1, .sequence_length = 8, .max_grad_norm = 1, .chunk_size = 300000};
  recipe.graph.is_frozen = [](const std::string& name) { return name.ends_with("_proj.weight"); };
  return recipe;
}

Tensors gradients_of(Training& training) {
  const Rows rows = Rows::random({8}, 1);
  training->step(rows.unpacked());
  return training.gradients();
}

TEST_P(CodedWeights, GiveTheGradientsOfTheirDecodedValues) {
  for (const Codes codes : {Codes::kNf4, Codes::kFp8, Codes::kMxfp4}) {
    const DType type = codes == Codes::kFp8 ? DType::kFp32 : DType::kBf16;
    Recipe recipe = frozen_projections(GetParam()).with(StateFormat{type, DType::kFp32});
    Training plain(recipe);
    recipe.graph.codes_of = [&](const std::string&) { return codes; };
    Training coded(recipe);
    plain.load_weights(coded.read(Field::kWeight));
    EXPECT_EQ(beyond_tolerance(gradients_of(coded), gradients_of(plain), type == DType::kFp32 ? 1e-4 : 0.03), "")
        << name_of(codes);
  }
}

}  // namespace
}  // namespace spillway::test

#include <algorithm>
#include <random>

#include "models/hf/config.h"
#include "models/hf/identity.h"
#include "models/hf/quantised_base.h"
#include "tests/runtime/io/refusal.h"
#include "tests/support/files.h"

namespace spillway::test {
namespace {

constexpr const char* kQuery = "model.layers.0.self_attn.q_proj.weight";
constexpr const char* kSkipped = "model.layers.1.self_attn.k_proj.weight";

class QuantisedTensors : public testing::Test {
 protected:
  std::shared_ptr<const QuantisedTensor> open(const std::string& name, const Quantization& scheme) const {
    return find_quantised(name, scheme, [&](const std::string& part) {
      const StoredTensor* stored = part == hidden_ ? nullptr : file_.find(part == renamed_ ? hidden_ : part);
      return stored != nullptr ? std::optional(ShardTensor{&file_, stored}) : std::nullopt;
    });
  }

  void expect_values(const std::string& name, const Quantization& scheme) const {
    const auto tensor = open(name, scheme);
    ASSERT_NE(tensor, nullptr) << name;
    EXPECT_EQ(tensor->shape(), file_.find("values/" + name)->shape);
    const std::vector<float> expected = file_.read_all("values/" + name);
    std::mt19937 random(1);
    for (int trial = 0; trial < 20; ++trial) {
      const auto first = static_cast<int64_t>(trial == 0 ? 0 : random() % expected.size());
      std::vector<float> run(trial == 0 ? expected.size() : random() % (expected.size() - first + 1));
      tensor->read(first, DType::kFp32, run);
      ASSERT_TRUE(std::equal(run.begin(), run.end(), expected.begin() + first)) << name << " from " << first;
    }
  }

  SafetensorsReader file_{fixture("quantised/tensors.safetensors")};
  std::string hidden_;
  std::string renamed_;  // The name that the hidden one is found under.
};

TEST_F(QuantisedTensors, HaveTheValuesThatTheirLibrariesGive) {
  for (const char* name : {"nf4", "nested", "wide"}) expect_values(name, {Codes::kNf4});
  expect_values("boxes", {.codes = Codes::kFp8, .block_rows = 2, .block_cols = 128});
  expect_values("scalar", {Codes::kFp8});
  expect_values("mxfp4", {Codes::kMxfp4});
  for (const Codes codes : {Codes::kNf4, Codes::kFp8, Codes::kMxfp4}) EXPECT_EQ(open("source", {codes}), nullptr);
}

TEST_F(QuantisedTensors, OneScaleIsForTheWholeMatrixUnderEitherName) {
  const Quantization unsaid{.codes = Codes::kFp8, .block_rows = 128, .block_cols = 128};
  expect_values("scalar", unsaid);
  hidden_ = "scalar_scale_inv";
  renamed_ = "scalar_scale";
  expect_values("scalar", unsaid);
}

TEST_F(QuantisedTensors, QuantisingGivesTheCodesAndScalesOfBitsandbytes) {
  const int64_t count = element_count(file_.find("source")->shape);
  std::vector<std::byte> ours(Encoding{.codes = Codes::kNf4}.bytes(count));
  std::vector<std::byte> theirs(ours.size());
  file_.read_codes("source", 0, {Codes::kNf4, ours.data(), 0, count});
  open("nf4", {Codes::kNf4})->read_codes(0, {Codes::kNf4, theirs.data(), 0, count});
  EXPECT_TRUE(ours == theirs);
}

TEST_F(QuantisedTensors, PartsThatAreMissingOrDoNotFitAreRefused) {
  const Quantization other_boxes{.codes = Codes::kFp8, .block_rows = 128, .block_cols = 128};
  EXPECT_THAT([&] { open("boxes", other_boxes); }, IsRefused("boxes_scale_inv", "should be 4 floats"));
  const auto in_boxes = [&](const std::string& part) {
    const StoredTensor* stored = file_.find(part == "scalar_scale_inv" ? "boxes_scale_inv" : part);
    return stored != nullptr ? std::optional(ShardTensor{&file_, stored}) : std::nullopt;
  };
  EXPECT_THAT([&] { find_quantised("scalar", other_boxes, in_boxes); }, IsRefused("runs of 64", "bf16 release"));
  hidden_ = "nested.nested_absmax";
  EXPECT_THAT([&] { open("nested", {Codes::kNf4}); }, IsRefused("there is no nested.nested_absmax"));
  hidden_ = "mxfp4_scales";
  EXPECT_THAT([&] { open("mxfp4", {Codes::kMxfp4}); }, IsRefused("there is no mxfp4_scales"));
}

Quantization scheme_of(const std::string& scheme) {
  return read_quantization(Json::parse(R"({"quantization_config": {)" + scheme + "}}", "config.json"));
}

TEST(Quantization, OtherSchemesAreRefusedWithARemedy) {
  for (const auto& [scheme, key] : std::vector<std::pair<std::string, std::string>>{
           {R"("quant_method": "gptq")", "quant_method"},
           {R"("quant_method": "compressed-tensors")", "quant_method"},
           {R"("quant_method": "bitsandbytes", "load_in_8bit": true)", "load_in_8bit"},
           {R"("load_in_4bit": true, "bnb_4bit_quant_type": "fp4")", "bnb_4bit_quant_type"},
           {R"("quant_method": "fp8", "fmt": "e5m2")", "fmt"},
           {R"("quant_method": "fp8", "weight_block_size": [1, 32])", "weight_block_size"}}) {
    EXPECT_THAT([&text = scheme] { scheme_of(text); }, IsRefused(key, "bf16 release"));
  }
}

TEST(Quantization, TheConfigTellsWhichProjectionsAreCoded) {
  const TensorNames names{.body = "model."};
  const Quantization fp8 = scheme_of(
      R"("quant_method": "fp8", "modules_to_not_convert": ["model.layers.*.mlp.gate", "layers.1", "o_proj"])");
  for (const std::string name : {"model.layers.7.mlp.gate", "model.layers.1.mlp.up_proj", "model.layers.2.a.o_proj"})
    EXPECT_EQ(fp8.codes_of(name + ".weight", names), Codes::kPlain) << name;
  for (const std::string name : {"model.layers.7.mlp.gate_proj", "model.layers.10.mlp.experts.0.up_proj"})
    EXPECT_EQ(fp8.codes_of(name + ".weight", names), Codes::kFp8) << name;
  const Quantization mxfp4 = scheme_of(R"("quant_method": "mxfp4")");
  EXPECT_EQ(mxfp4.codes_of(kQuery, names), Codes::kPlain);
  EXPECT_EQ(mxfp4.codes_of("model.layers.0.mlp.experts.3.down_proj.weight", names), Codes::kMxfp4);
}

class QuantisedFolder : public testing::Test {
 protected:
  Graph graph(const BaseChoice& choice, std::shared_ptr<const WeightFiles> weights) const {
    const ModelConfig model = read_model_config(config_);
    return model.graph({.type = DType::kBf16,
                        .is_frozen = [](const std::string& /*name*/) { return true; },
                        .codes_of = base_codes(choice, config_, model.names, std::move(weights))},
                       {});
  }

  std::filesystem::path folder_ = fixture("quantised/llama");
  Json config_ = read_config_file(folder_);
  std::shared_ptr<const WeightFiles> weights_ = std::make_shared<WeightFiles>(folder_, config_, Notify());
};

TEST_F(QuantisedFolder, ItsConfigAndItsFilesGiveTheSameEncodings) {
  for (const Graph& built : {graph({.adapted = true}, weights_), graph({.adapted = true}, nullptr)}) {
    for (const Parameter& parameter : built.parameters()) {
      for (const TensorInfo& part : parameter.parts) {
        const bool coded = part.name.ends_with("_proj.weight") && part.name != kSkipped;
        EXPECT_EQ(parameter.encoding.codes, coded ? Codes::kNf4 : Codes::kPlain) << part.name;
      }
    }
  }
  EXPECT_FALSE(has_codes(graph({}, weights_)));
  EXPECT_THAT([&] { graph({Codes::kFp8, true}, weights_); }, IsRefused("already quantised, as nf4"));
  EXPECT_THAT([&] { graph({Codes::kNf4, false}, weights_); }, IsRefused("--lora-rank"));
}

TEST_F(QuantisedFolder, AMergeGetsTheValuesThatProductsRead) {
  std::vector<float> expected = SafetensorsReader(fixture("quantised/llama_values.safetensors")).read_all(kQuery);
  for (float& value : expected) value = widen(narrow<Bf16>(value));
  std::vector<float> seen(expected.size());
  as_encoded(weights_, weights_, graph({.adapted = true}, weights_))->read(kQuery, 0, seen);
  EXPECT_EQ(seen, expected);
}

TEST_F(QuantisedFolder, EveryCodeAndScaleCountsInItsIdentityAndMustBeFinite) {
  const ScratchFolder scratch;
  const auto identity_with = [&](const std::string& tensor, std::string_view bytes) {
    const StoredTensor stored = *SafetensorsReader(folder_ / kSingleWeightsFile).find(tensor);
    write_file(scratch / kSingleWeightsFile,
               read_file(folder_ / kSingleWeightsFile)
                   .replace(stored.offset + stored.bytes - bytes.size(), bytes.size(), bytes));
    const WeightFiles changed(scratch.path(), config_, {});
    return identify(config_, &changed, DType::kFp32).at(kTensorsIdentity);
  };
  const std::string original = identify(config_, weights_.get(), DType::kFp32).at(kTensorsIdentity);
  EXPECT_EQ(identity_with(kQuery, ""), original);
  for (const char* part : {"", ".absmax"}) EXPECT_NE(identity_with(std::string(kQuery) + part, "abc"), original);
  EXPECT_THAT([&] { identity_with(std::string(kQuery) + ".nested_absmax", "\xff\xff\xff\x7f"); },
              IsRefused("nested_absmax holds nan"));
}

}  // namespace
}  // namespace spillway::test

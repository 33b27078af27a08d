#include "models/hf/weights.h"

#include <cmath>

#include "models/hf/identity.h"
#include "runtime/io/safetensors_writer.h"
#include "tests/runtime/io/refusal.h"
#include "tests/support/files.h"

namespace spillway::test {
namespace {

namespace fs = std::filesystem;
using testing::AllOf;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;

constexpr const char* kEmbedding = "model.embed_tokens.weight";
constexpr const char* kNorm = "model.norm.weight";
constexpr const char* kHead = "lm_head.weight";

// A tensor of one value but for its last element.
struct Filled {
  StoredTensor tensor;
  float value = 0;
  float last = value;
};

// More than one block of the comparison with the head.
Shape matrix() { return {300, 256}; }
Filled embedding(float value = 1) { return {{kEmbedding, "BF16", matrix()}, value}; }
Filled norm(float value = 2) { return {{kNorm, "F32", {256}}, value}; }
Filled head(float value, float last) { return {{kHead, "F16", matrix()}, value, last}; }

class HfWeights : public testing::Test {
 protected:
  HfWeights() { fs::create_directory(model_); }

  void save(std::string_view file, const std::vector<Filled>& all) const {
    std::vector<StoredTensor> tensors;
    for (const Filled& filled : all) tensors.push_back(filled.tensor);
    SafetensorsWriter writer(model_ / file, tensors);
    for (const Filled& filled : all) {
      if (!dtype_of_stored(filled.tensor.type)) continue;
      std::vector<float> values(element_count(filled.tensor.shape), filled.value);
      values.back() = filled.last;
      writer.write(filled.tensor.name, 0, values);
    }
  }

  void save_index(std::string_view norm_file) const {
    write_file(model_ / kWeightsIndexFile,
               fmt::format(R"({{"weight_map": {{"{}": "a.safetensors", "{}": "{}"}}}})", kEmbedding, kNorm, norm_file));
  }

  void save_sharded() const {
    save("a.safetensors", {embedding()});
    save("b.safetensors", {norm()});
    save_index("b.safetensors");
  }

  WeightFiles open(bool tied = true) {
    std::vector<TensorInfo> wanted = {{kEmbedding, matrix()}, {kNorm, {256}}};
    if (!tied) wanted.push_back({kHead, matrix()});
    return {Shards(model_, Json::parse(config_, "config.json")),
            wanted,
            {"model.", "model.embed_tokens", "lm_head", tied},
            [this](const std::string& line) { notes_.push_back(line); }};
  }
  std::function<void()> opening(bool tied = true) {
    return [this, tied] { open(tied); };
  }

  static float first_of(const WeightFiles& weights, const std::string& name) {
    float value = 0;
    weights.read(name, 0, std::span(&value, 1));
    return value;
  }

  ScratchFolder scratch_;
  fs::path model_ = scratch_ / "model";
  std::string config_ = "{}";
  std::vector<std::string> notes_;
};

TEST_F(HfWeights, ReadsOneFileOfMixedTypes) {
  save("model.safetensors", {embedding(), norm()});
  const WeightFiles weights = open();
  EXPECT_EQ(first_of(weights, kEmbedding), 1);
  EXPECT_EQ(first_of(weights, kNorm), 2);
  EXPECT_EQ(weights.stored_type(), DType::kBf16);
  EXPECT_THAT(notes_, IsEmpty());
}

TEST_F(HfWeights, ListsUnusedTensorsOfAnyType) {
  save("model.safetensors", {embedding(), norm(), {{"position_ids", "I64", {4}}}, {{"inv_freq", "F32", {4}}}});
  open();
  EXPECT_THAT(notes_, ElementsAre(AllOf(HasSubstr("position_ids"), HasSubstr("inv_freq"))));
}

TEST_F(HfWeights, ReadsAModelSavedWithoutItsPrefix) {
  save("model.safetensors", {{{"embed_tokens.weight", "F16", matrix()}, 3}, {{"norm.weight", "F16", {256}}, 4}});
  EXPECT_EQ(first_of(open(), kNorm), 4);
  EXPECT_THAT(notes_, IsEmpty());
}

TEST_F(HfWeights, RefusesAMissingMisshapenOrQuantizedTensor) {
  save("model.safetensors", {embedding()});
  EXPECT_THAT(opening(), IsRefused("model.safetensors lacks model.norm.weight"));
  save("model.safetensors", {embedding(), norm()});
  EXPECT_THAT(opening(/*tied=*/false), IsRefused("lacks lm_head.weight", "tie_word_embeddings"));
  save("model.safetensors", {{{kEmbedding, "F32", {256, 300}}}, norm()});
  EXPECT_THAT(opening(), IsRefused("model.safetensors", kEmbedding, "[256, 300]", "[300, 256]"));
  save("model.safetensors", {{{kEmbedding, "F8_E4M3", matrix()}}, norm()});
  EXPECT_THAT(opening(), IsRefused(kEmbedding, "F8_E4M3"));
}

TEST_F(HfWeights, ATiedHeadMayBeEqualOrAloneButNotDifferent) {
  save("model.safetensors", {embedding(), norm(), head(1, 1)});
  EXPECT_EQ(first_of(open(), kEmbedding), 1);
  save("model.safetensors", {norm(), head(5, 5)});
  EXPECT_EQ(first_of(open(), kEmbedding), 5);
  EXPECT_THAT(notes_, IsEmpty());

  save("model.safetensors", {embedding(), norm(), head(1, 1.5)});
  EXPECT_THAT(opening(), IsRefused("lm_head.weight differs", "tie_word_embeddings"));
  EXPECT_EQ(first_of(open(/*tied=*/false), kHead), 1);
}

TEST_F(HfWeights, TheIndexDecides) {
  save_sharded();
  save("a.safetensors", {embedding(), norm(8)});
  write_file(model_ / "consolidated.safetensors", "never opened");
  write_file(model_ / "pytorch_model.bin", "never opened");
  const WeightFiles weights = open();
  EXPECT_EQ(first_of(weights, kEmbedding), 1);
  EXPECT_EQ(first_of(weights, kNorm), 2);
  EXPECT_THAT(notes_, ElementsAre(HasSubstr("ignoring consolidated.safetensors")));
}

TEST_F(HfWeights, AsInTransformersTheConfigComesBeforeTheSingleFileAndThatBeforeTheIndex) {
  save_sharded();
  save("model.safetensors", {embedding(9), norm(9)});
  EXPECT_EQ(first_of(open(), kNorm), 9);
  EXPECT_THAT(notes_, ElementsAre(HasSubstr("ignoring a.safetensors, b.safetensors")));
  config_ = R"({"transformers_weights": "model.safetensors.index.json"})";
  EXPECT_EQ(first_of(open(), kNorm), 2);
  config_ = R"({"transformers_weights": "../model/model.safetensors"})";
  EXPECT_THAT(opening(), IsRefused("transformers_weights", "inside the model's folder"));
}

TEST_F(HfWeights, ASecondCopyOfAWantedTensorDoesNotPassThrough) {
  save("model.safetensors", {embedding(), norm(), head(1, 1), {{"norm.weight", "F32", {256}}}, {{"mtp", "F32", {1}}}});
  const WeightFiles weights = open();
  ASSERT_EQ(weights.unused().size(), 1);
  EXPECT_EQ(weights.unused()[0].stored->name, "mtp");
}

TEST_F(HfWeights, OutlivesItsFolderButNotAChangeInPlace) {
  save("model.safetensors", {embedding(), norm()});
  fs::last_write_time(model_ / "model.safetensors", fs::file_time_type::clock::now() - std::chrono::hours(1));
  const WeightFiles weights = open();
  fs::create_hard_link(model_ / "model.safetensors", scratch_ / "kept");
  fs::remove_all(model_);
  EXPECT_EQ(first_of(weights, kNorm), 2);
  write_file(scratch_ / "kept", read_file(scratch_ / "kept"));
  EXPECT_THAT([&] { first_of(weights, kNorm); }, Fails("was changed while it was in use"));
}

TEST_F(HfWeights, OneElementAnywhereTellsModelsApartAndShardingDoesNot) {
  const auto identity = [&] {
    const WeightFiles weights = open();
    return identify(Json::parse("{}", ""), &weights, DType::kFp16);
  };
  save_sharded();
  const Identity sharded = identity();
  save("model.safetensors", {norm(), embedding()});
  EXPECT_EQ(identity(), sharded);
  save("model.safetensors", {norm(), {embedding().tensor, 1, 2}});
  EXPECT_NE(identity().at(kTensorsIdentity), sharded.at(kTensorsIdentity));
  save("model.safetensors", {norm(), {embedding().tensor, 1, NAN}});
  EXPECT_THAT(identity, IsRefused(kEmbedding, "must be finite"));
  save("model.safetensors", {{norm().tensor, 1, -INFINITY}, embedding()});
  EXPECT_THAT(identity, IsRefused(kNorm, "must be finite"));
  save("model.safetensors", {{norm().tensor, 1, -1e5F}, embedding()});
  EXPECT_THAT(identity, IsRefused(kNorm, "too large for fp16"));
  save("model.safetensors", {norm(), embedding(), {{"mask", "F32", {1}}, -INFINITY}});
  EXPECT_NO_THROW(identity());
}

TEST_F(HfWeights, FollowsLinksAsInTheHubCache) {
  save_sharded();
  fs::rename(model_, scratch_ / "blobs");
  fs::create_directory(model_);
  for (const fs::directory_entry& blob : fs::directory_iterator(scratch_ / "blobs")) {
    fs::create_symlink("../blobs" / blob.path().filename(), model_ / blob.path().filename());
  }
  EXPECT_EQ(first_of(open(), kNorm), 2);
  fs::remove(scratch_ / "blobs/b.safetensors");
  EXPECT_THAT(opening(), IsRefused("b.safetensors is a symbolic link"));
}

TEST_F(HfWeights, NamesAShardThatIsShortMissingOrWrong) {
  save_sharded();
  fs::resize_file(model_ / "b.safetensors", fs::file_size(model_ / "b.safetensors") - 1);
  EXPECT_THAT(opening(), IsRefused("b.safetensors is cut short"));
  fs::remove(model_ / "b.safetensors");
  EXPECT_THAT(opening(), IsRefused("b.safetensors is missing"));
  save_index("a.safetensors");
  EXPECT_THAT(opening(), IsRefused("a.safetensors has no tensor model.norm.weight"));
  write_file(model_ / kWeightsIndexFile, "{}");
  EXPECT_THAT(opening(), IsRefused(kWeightsIndexFile, "weight_map is missing"));
}

TEST_F(HfWeights, RefusesANameThatLeavesTheFolder) {
  save_sharded();
  fs::copy(model_ / "b.safetensors", scratch_ / "b.safetensors");
  const std::string absolute = scratch_ / "b.safetensors";
  for (const char* name :
       {"../b.safetensors", "sub/../../b.safetensors", absolute.c_str(), "b.safetensors\\u0000", ""}) {
    save_index(name);
    EXPECT_THAT(opening(), IsRefused(kWeightsIndexFile, kNorm, "inside the model's folder")) << name;
  }
}

TEST_F(HfWeights, SaysWhatToDoWithoutSafetensors) {
  EXPECT_THAT(opening(), IsRefused("--from-scratch"));
  write_file(model_ / "pytorch_model-00001-of-00002.bin", "never opened");
  EXPECT_THAT(opening(), IsRefused("pickles", "pytorch_model-00001-of-00002.bin", "save_pretrained"));
  save("model-00001-of-00002.safetensors", {norm()});
  EXPECT_THAT(opening(), IsRefused("model-00001-of-00002.safetensors", kWeightsIndexFile));
}

}  // namespace
}  // namespace spillway::test

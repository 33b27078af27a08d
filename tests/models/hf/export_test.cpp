#include "models/hf/export.h"

#include <cmath>
#include <set>
#include <thread>

#include "models/hf/chat_files.h"
#include "models/hf/config.h"
#include "models/hf/rounding.h"
#include "models/hf/weights.h"
#include "tests/runtime/io/file_size_limit.h"
#include "tests/runtime/io/refusal.h"
#include "tests/support/files.h"

namespace spillway::test {
namespace {

namespace fs = std::filesystem;
using testing::ElementsAre;

// Values that depend on the position alone.
class Computed : public TensorSource {
 public:
  explicit Computed(std::function<float(int64_t)> value) : value_(std::move(value)) {}

  void read(const std::string& /*name*/, int64_t first, std::span<float> out) const override {
    EXPECT_EQ(std::this_thread::get_id(), thread_);
    pieces.emplace_back(first, out.size());
    for (float& element : out) element = value_(first++);
  }

  mutable std::vector<std::pair<int64_t, int64_t>> pieces;

 private:
  std::function<float(int64_t)> value_;
  std::thread::id thread_ = std::this_thread::get_id();
};

std::set<std::string> names_in(const fs::path& folder) {
  std::set<std::string> names;
  for (const fs::directory_entry& entry : fs::directory_iterator(folder)) names.insert(entry.path().filename());
  return names;
}

class HfExport : public testing::Test {
 protected:
  HfExport() {
    fs::copy(fixture("models/llama"), source_);
    for (const StoredTensor& tensor : original_.tensors()) tensors_.push_back({tensor.name, tensor.shape});
  }

  void export_original(DType type = DType::kFp32, int64_t max_shard_bytes = kDefaultShardBytes) const {
    export_model(ModelFiles(source_), out_, {.model = tensors_, .type = type, .max_shard_bytes = max_shard_bytes},
                 original_);
  }

  void export_one(const fs::path& out, const TensorInfo& tensor, const TensorSource& values, DType type,
                  uint64_t seed = 0) const {
    export_model(ModelFiles(source_), out, {.model = {tensor}, .type = type, .seed = seed}, values);
  }

  void expect_original(DType type = DType::kFp32) const {
    const WeightFiles weights(out_, read_config_file(out_), [](const std::string& note) { ADD_FAILURE() << note; });
    EXPECT_EQ(weights.stored_type(), type);
    EXPECT_EQ(configured_dtype(read_config_file(out_)), type);
    for (const TensorInfo& tensor : tensors_) {
      std::vector<float> expected = original_.read_all(tensor.name);
      round_randomly(expected, type, 0, tensor.name, 0);
      std::vector<float> values(expected.size());
      weights.read(tensor.name, 0, values);
      EXPECT_EQ(values, expected) << tensor.name;
    }
    EXPECT_THAT(names_in(out_.parent_path()), ElementsAre("final"));
  }

  ScratchFolder scratch_;
  fs::path source_ = scratch_ / "source";
  fs::path out_ = scratch_ / "run/final";
  SafetensorsReader original_{fixture("models/llama/model.safetensors")};
  std::vector<TensorInfo> tensors_;
};

TEST_F(HfExport, RoundTripsInEachType) {
  for (const DType type : {DType::kFp32, DType::kBf16, DType::kFp16}) {
    export_original(type);
    expect_original(type);
    EXPECT_THAT(names_in(out_), ElementsAre("config.json", "model.safetensors"));
  }
  EXPECT_EQ(SafetensorsReader(out_ / "model.safetensors").metadata().at("format"), "pt");
  EXPECT_EQ(read_config_file(out_)["architectures"].items(1).at(0).text(), "LlamaForCausalLM");
}

TEST_F(HfExport, ShardsHoldToTheLimitUnlessOneTensorIsLarger) {
  constexpr int64_t kLimit = 10'000;
  export_original(DType::kFp32, kLimit);
  expect_original();
  const Shards shards(out_, read_config_file(out_));
  std::map<const SafetensorsReader*, int64_t> bytes;
  int64_t total = 0;
  for (const ShardTensor& tensor : shards.tensors()) {
    bytes[tensor.file] += tensor.stored->bytes;
    total += tensor.stored->bytes;
  }
  for (const auto& [file, held] : bytes) EXPECT_TRUE(held <= kLimit || file->tensors().size() == 1) << file->path();
  EXPECT_TRUE(fs::exists(out_ / fmt::format("model-00002-of-{:05}.safetensors", bytes.size())));
  EXPECT_EQ(Json::read(shards.listing())["metadata"]["total_size"].number(), total);
}

TEST_F(HfExport, ReadsALargeTensorInAscendingBoundedPieces) {
  constexpr int64_t kPiece = 2 * kMiB;
  const Computed values([](int64_t index) { return static_cast<float>(index); });
  export_one(out_, {"big", {2 * kPiece + 5}}, values, DType::kFp32);
  EXPECT_THAT(values.pieces, ElementsAre(std::pair(0, kPiece), std::pair(kPiece, kPiece), std::pair(2 * kPiece, 5)));
  int64_t index = 0;
  int64_t wrong = 0;
  for (const float value : SafetensorsReader(out_ / "model.safetensors").read_all("big")) {
    wrong += value != static_cast<float>(index++);
  }
  EXPECT_EQ(wrong, 0);
}

TEST_F(HfExport, CopiesTheTokenizerAndTemplatesButNoCodeOrOtherWeights) {
  write_file(scratch_ / "blob", "\xef\xbb\xbf{}");
  fs::create_symlink(scratch_ / "blob", source_ / "tokenizer.json");
  for (const char* name : {"tokenizer.model", "generation_config.json", "chat_template.jinja", "LICENSE.txt",
                           "additional_chat_templates/tools.jinja", "modeling.py", "pytorch_model.bin", "Use Policy.md",
                           "check_license.py"}) {
    write_file(source_ / name, name);
  }
  export_original();
  fs::remove(scratch_ / "blob");
  EXPECT_THAT(names_in(out_), ElementsAre("LICENSE.txt", "Use Policy.md", "additional_chat_templates",
                                          "chat_template.jinja", "config.json", "generation_config.json",
                                          "model.safetensors", "tokenizer.json", "tokenizer.model"));
  EXPECT_EQ(read_file(out_ / "tokenizer.json"), "{}");
  EXPECT_EQ(read_file(out_ / "additional_chat_templates/tools.jinja"), "additional_chat_templates/tools.jinja");
}

TEST_F(HfExport, ReplacesAnEarlierExportAndKeepsWhatTheUserAdded) {
  export_original(DType::kBf16, 10'000);
  write_file(out_ / "README.md", "my card");
  write_file(out_ / "notes/deep/eval.txt", "my scores");
  fs::create_symlink("nowhere", out_ / "link");
  export_original();
  expect_original();
  EXPECT_THAT(names_in(out_), ElementsAre("README.md", "config.json", "link", "model.safetensors", "notes"));
  EXPECT_EQ(read_file(out_ / "notes/deep/eval.txt"), "my scores");
  EXPECT_EQ(fs::read_symlink(out_ / "link"), "nowhere");
}

TEST_F(HfExport, AFailureLeavesTheEarlierExportWhole) {
  export_original();
  const auto fill_the_disk = [&] {
    const FileSizeLimit limit(20'000);
    export_original(DType::kBf16);
  };
  EXPECT_THAT(fill_the_disk, Fails("cannot write", "model.safetensors"));
  expect_original();

  const Computed broken([](int64_t index) { return index < 2 * kMiB ? 0.0F : throw Error("the device is gone"); });
  EXPECT_THAT([&] { export_one(out_, {"big", {3 * kMiB}}, broken, DType::kBf16); }, Fails("is gone"));
  expect_original();

  const Computed large([](int64_t) { return -70000.0F; });
  EXPECT_THAT([&] { export_one(out_, {"w", {4}}, large, DType::kFp16); }, Fails("w holds -70000", "bf16"));
  expect_original();

  const Computed diverged([](int64_t) { return NAN; });
  EXPECT_THAT([&] { export_one(out_, {"w", {4}}, diverged, DType::kFp32); }, Fails("w holds nan"));
  expect_original();
}

TEST_F(HfExport, AChangeBelowTheLastPlaceSurvivesInTheMeanAndOtherValuesKeepTheirBits) {
  constexpr int64_t kCount = 200'000;
  for (const auto& [type, last_place] : {std::pair(DType::kBf16, 0x1p-7F), std::pair(DType::kFp16, 0x1p-10F)}) {
    const float changed = 1 + last_place / 16;
    const Computed values([&](int64_t index) { return index % 2 == 0 ? changed : index % 4 == 1 ? -0.0F : 0x1p-20F; });
    const auto exported = [&, type = type](uint64_t seed, const std::string& name) {
      export_one(out_, {name, {kCount}}, values, type, seed);
      return SafetensorsReader(out_ / "model.safetensors").read_all(name);
    };
    const std::vector<float> rounded = exported(1, "w");
    int64_t up = 0, wrong = 0;
    for (int64_t index = 0; index < kCount; index += 2) {
      up += rounded[index] == 1 + last_place;
      wrong += rounded[index] != 1 && rounded[index] != 1 + last_place;
      wrong += bits_of(rounded[index + 1]) != bits_of(index % 4 == 0 ? -0.0F : 0x1p-20F);
    }
    EXPECT_EQ(wrong, 0);
    EXPECT_NEAR(up, kCount / 2.0 / 16, 4 * std::sqrt(kCount / 2.0 / 16));
    EXPECT_TRUE(exported(1, "w") == rounded);
    EXPECT_FALSE(exported(2, "w") == rounded);
    EXPECT_FALSE(exported(1, "v") == rounded);

    std::vector<float> piece(70'000, changed);
    round_randomly(piece, type, 1, "w", 60'000);
    for (int64_t index = 0; index < std::ssize(piece); index += 2) wrong += piece[index] != rounded[60'000 + index];
    EXPECT_EQ(wrong, 0);
  }
  export_one(out_, {"w", {64}}, Computed([](int64_t) { return 65519.0F; }), DType::kFp16);
  EXPECT_THAT(SafetensorsReader(out_ / "model.safetensors").read_all("w"), testing::Each(65504.0F));
}

TEST_F(HfExport, TheEndOfTurnJoinsTheStopTokens) {
  const auto stops = [&](const char* config, const char* generation) {
    ModelFiles files(source_);
    files.set(kConfigFile, config);
    if (generation != nullptr) files.set("generation_config.json", generation);
    add_stop_tokens(files, std::vector{7});
    std::string text(files.has("generation_config.json") ? files.text("generation_config.json") : "");
    std::erase_if(text, [](char c) { return c == ' ' || c == '\n'; });
    return text;
  };
  EXPECT_EQ(stops(R"({"eos_token_id": 7})", nullptr), "");
  EXPECT_EQ(stops(R"({"bos_token_id": 1, "eos_token_id": 2})", nullptr), R"({"bos_token_id":1,"eos_token_id":[2,7]})");
  EXPECT_EQ(stops(R"({"eos_token_id": 7})", R"({"top_k": 3})"), R"({"eos_token_id":[7],"top_k":3})");
  EXPECT_EQ(stops("{}", R"({"eos_token_id": [3, 4], "_from_model_config": true})"), R"({"eos_token_id":[3,4,7]})");
}

TEST_F(HfExport, AGivenTemplateReplacesAllOthers) {
  write_file(source_ / "tokenizer_config.json", R"({"chat_template": "old", "eos_token": "</s>"})");
  for (const char* name : {"chat_template.json", "additional_chat_templates/tool_use.jinja"})
    write_file(source_ / name, "old");
  ModelFiles files(source_);
  set_chat_template(files, "new");
  EXPECT_THAT(files.names(), ElementsAre("chat_template.jinja", "config.json", "tokenizer_config.json"));
  EXPECT_EQ(files.text("chat_template.jinja"), "new");
  EXPECT_EQ(files.json("tokenizer_config.json")["chat_template"].text(), "new");
  EXPECT_EQ(files.json("tokenizer_config.json")["eos_token"].text(), "</s>");
}

TEST_F(HfExport, NeverChangesTheSource) {
  const ModelFiles files(source_);
  const auto exporting = [&](const fs::path& out) {
    return [&, out] { export_model(files, out, {.model = tensors_}, original_); };
  };
  const auto refused = IsRefused("the model that it came from");
  fs::rename(source_, scratch_ / "moved");
  EXPECT_THAT(exporting(scratch_ / "moved"), refused);
  fs::rename(scratch_ / "moved", source_);
  fs::create_directory_symlink(source_, scratch_ / "link");
  EXPECT_THAT(exporting(scratch_ / "link"), refused);

  const std::string weights = read_file(source_ / "model.safetensors");
  fs::copy(source_, scratch_ / "hard", fs::copy_options::recursive | fs::copy_options::create_hard_links);
  exporting(scratch_ / "hard")();
  EXPECT_TRUE(read_file(source_ / "model.safetensors") == weights);

  // The source's weights are a link to a link to those.
  write_file(scratch_ / "between/config.json", "{}");
  fs::create_symlink("../hard/model.safetensors", scratch_ / "between/model.safetensors");
  fs::remove(source_ / "model.safetensors");
  fs::create_symlink("../between/model.safetensors", source_ / "model.safetensors");
  EXPECT_THAT(exporting(scratch_ / "between"), refused);
  EXPECT_THAT(exporting(scratch_ / "hard"), refused);

  write_file(scratch_ / "hub/models--a--b/snapshots/0123/config.json", "{}");
  EXPECT_THAT(exporting(scratch_ / "hub/models--a--b/snapshots/0123"), IsRefused("Hugging Face's cache"));
}

TEST_F(HfExport, RefusesBeforeReadingAnyValue) {
  const Computed values([](int64_t) { return 0.0F; });
  const auto exporting = [&](const fs::path& out, int64_t elements = 4) {
    return [&, out, elements] { export_one(out, {"w", {elements}}, values, DType::kFp32); };
  };
  write_file(scratch_ / "documents/thesis.txt", "years of work");
  EXPECT_THAT(exporting(out_, int64_t{1} << 55), IsRefused("the export needs", "is free"));
  EXPECT_THAT(exporting(source_ / "."), IsRefused("the model that it came from"));
  EXPECT_THAT(exporting(scratch_ / "documents"), IsRefused("documents", "not a model folder"));
  EXPECT_THAT(exporting(scratch_ / "documents/thesis.txt"), IsRefused("thesis.txt is a file"));
  fs::create_symlink("gone", source_ / "tokenizer.json");
  EXPECT_THAT(exporting(out_), IsRefused("tokenizer.json"));
  EXPECT_THAT(values.pieces, testing::IsEmpty());
  EXPECT_EQ(read_file(scratch_ / "documents/thesis.txt"), "years of work");
}

}  // namespace
}  // namespace spillway::test

#include <random>

#include "chunks/checkpoint/reader.h"
#include "chunks/checkpoint/writer.h"
#include "tests/chunks/checkpoint/hand_cut.h"
#include "tests/runtime/io/refusal.h"
#include "tests/support/files.h"

namespace spillway::test {
namespace {

namespace fs = std::filesystem;

class CheckpointDamage : public testing::Test {
 protected:
  CheckpointDamage() {
    StagedFolder staged(folder_);
    write_file(staged.path() / "notes.txt", "beside the tensors");
    const std::string part =
        write_rank_files(staged.path(), 0, cut_state({"w", {3, 4}}, {{{0, 0}, {3, 1}, 0, 3}, {{0, 1}, {3, 3}, 0, 9}}));
    commit_checkpoint(staged, std::span(&part, 1), {7, DType::kBf16, {{"scale", 0.1}}, {{"name", "\"é\"\n"}}});
    const std::string text = read_file(folder_ / kManifestFile);
    body_ = text.substr(text.find('\n') + 1);
  }

  void verify() const { CheckpointReader(folder_).verify(); }

  // With a checksum that matches, as if a faulty program had written it.
  void rewrite(const std::string& from, const std::string& to) const {
    std::string body = body_;
    write_file(folder_ / kManifestFile, seal_manifest(body.replace(body.find(from), from.size(), to)));
  }

  ScratchFolder scratch_;
  fs::path folder_ = scratch_ / "step-7";
  std::string body_;
};

TEST_F(CheckpointDamage, TheRecordReadsBack) {
  const CheckpointReader checkpoint(folder_);
  EXPECT_EQ(checkpoint.record().step, 7);
  EXPECT_EQ(checkpoint.record().export_type, DType::kBf16);
  EXPECT_EQ(checkpoint.record().progress.at("scale"), 0.1);
  EXPECT_EQ(checkpoint.record().settings.at("name"), "\"é\"\n");
}

TEST_F(CheckpointDamage, EveryFlippedByteOfEveryFileIsFound) {
  for (const fs::directory_entry& file : fs::directory_iterator(folder_)) {
    for (int64_t position = 0; position < static_cast<int64_t>(file.file_size()); ++position) {
      flip_byte(file, position);
      ASSERT_THAT([&] { verify(); },
                  testing::ThrowsMessage<DamagedCheckpoint>(testing::HasSubstr(file.path().string())))
          << position;
      flip_byte(file, position);
    }
  }
  verify();
}

TEST_F(CheckpointDamage, AFileThatIsShortLongEmptyOrMissingIsFound) {
  for (const char* name : {kManifestFile, "exp_avg-00000.safetensors", "notes.txt"}) {
    const std::string whole = read_file(folder_ / name);
    const auto is_damage = testing::ThrowsMessage<DamagedCheckpoint>(testing::HasSubstr(name));
    for (const std::string& content : {whole.substr(0, whole.size() - 1), whole + " ", std::string()}) {
      write_file(folder_ / name, content);
      EXPECT_THAT([&] { verify(); }, is_damage);
    }
    fs::remove(folder_ / name);
    EXPECT_THAT([&] { verify(); }, is_damage);
    write_file(folder_ / name, whole);
  }
}

TEST_F(CheckpointDamage, WeightsNeedNoMomentFiles) {
  fs::remove(folder_ / "exp_avg-00000.safetensors");
  const CheckpointReader checkpoint(folder_, kWeightsOnly);
  checkpoint.verify();
  EXPECT_EQ(checkpoint.bytes_read(), 48);
}

TEST_F(CheckpointDamage, ALaterVersionIsRefusedAndNotTakenForDamage) {
  rewrite(R"("version": 1)", R"("version": 3)");
  EXPECT_THAT([&] { verify(); }, IsRefused("version 3", "later Spillway"));
  EXPECT_THAT([&] { verify(); }, testing::Not(testing::Throws<DamagedCheckpoint>()));
}

TEST_F(CheckpointDamage, AManifestThatMakesNoSenseIsRefused) {
  const std::vector<std::array<std::string, 3>> cases = {
      {"notes.txt", "../notes.txt", "no file within"},
      {"notes.txt", (scratch_ / "notes.txt").string(), "no file within"},
      {R"("shape": [3, 4])", R"("shape": [3, 3])", "a piece outside it"},
      {R"("shape": [3, 4])", R"("shape": [4, 4])", "leave a gap"},
      {R"("shape": [3, 4])", R"("shape": [4000000000000, 4000000000000])", "impossible shape"},
      {R"("position": )", R"("position": 9)", "outside its file"},
      {R"("field": "weight")", R"("field": "bias")", "no such field"}};
  for (const auto& [from, to, message] : cases) {
    rewrite(from, to);
    EXPECT_THAT([&] { verify(); }, IsRefused(message)) << to;
  }
}

TEST_F(CheckpointDamage, FuzzedManifestsAreRefusedOrReadWithinBounds) {
  constexpr std::array kWords = {"0",   "1", "9", "-", ",", "\"", "[", "}", "", "null", "1e9", "72057594037927936",
                                 "1, 1"};
  std::mt19937 random(6);  // NOLINT(bugprone-random-generator-seed): the same cases on every run.
  int refused = 0;
  constexpr int kRounds = 3000;
  for (int round = 0; round < kRounds; ++round) {
    std::string body = body_;
    for (uint32_t edits = 1 + random() % 2; edits > 0; --edits) {
      // Mostly at numbers, where the text stays JSON.
      const size_t anywhere = random() % body.size();
      const size_t digit = body.find_first_of("0123456789", anywhere);
      body.replace(round % 4 == 0 || digit == std::string::npos ? anywhere : digit, 1,
                   kWords[random() % kWords.size()]);
    }
    fs::remove(folder_ / kManifestFile);  // Some file systems sync a file that is overwritten.
    write_file(folder_ / kManifestFile, seal_manifest(body));
    try {
      const CheckpointReader checkpoint(folder_);
      for (const TensorInfo& tensor : checkpoint.manifest().tensors) {
        std::vector<float> values(element_count(tensor.shape), -1);
        checkpoint.read(Field::kWeight, tensor.name, 0, values);
        ASSERT_THAT(values, testing::Each(testing::Ge(0))) << body;
      }
    } catch (const Refusal&) {
      ++refused;
    }
  }
  EXPECT_GT(refused, kRounds / 2);
  EXPECT_LT(refused, kRounds);
}

}  // namespace
}  // namespace spillway::test

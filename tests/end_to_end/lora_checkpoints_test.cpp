// What a LoRA run leaves on the disk, and how that finds its base again.

#include "chunks/checkpoint/reader.h"
#include "runtime/io/json.h"
#include "runtime/io/safetensors_reader.h"
#include "tests/end_to_end/resume_support.h"
#include "tests/runtime/io/file_size_limit.h"

namespace spillway::test {
namespace {

namespace fs = std::filesystem;
using testing::AllOf;
using testing::HasSubstr;

class LoraFiles : public RunFolderTest {
 protected:
  static std::string lora(const std::string& out, const std::string& flags = "") {
    return train(out, "--lora-rank 2 --lr-schedule constant --warmup 0 " + flags +
                          (flags.find("--steps") == std::string::npos ? " --steps 4" : ""));
  }

  bool has(const std::string& path) const { return fs::exists(scratch_ / path); }

  // As `other`: the model, but for the lowest bit of one weight.
  void make_other_model() {
    fs::copy(scratch_ / "model", scratch_ / "other");
    std::string bytes = read_file(scratch_ / "model/model.safetensors");
    bytes[bytes.size() - 4] ^= 1;
    write_file(scratch_ / "other/model.safetensors", bytes);
  }
};

TEST_F(LoraFiles, ACheckpointHoldsOnlyTheAdapterAndResumesToTheSameBits) {
  const std::string flags = "--lora-modules-to-save norm --lora-dropout 0.2 --precision bf16 ";
  run(lora("whole", flags));
  run(lora("run", flags + "--stop-after 2"));
  const CheckpointReader checkpoint(scratch_ / "run/checkpoints/step-2");
  EXPECT_EQ(checkpoint.manifest().tensors.size(), 2 * 7 * 2 + 1);
  EXPECT_TRUE(checkpoint.has(Field::kSecondMoment, "model.norm.weight"));
  EXPECT_THAT(checkpoint.manifest().text(), HasSubstr(R"("version": 2)"));
  run(lora("run", flags));
  expect_same_result("run", "whole");
  EXPECT_TRUE(files("run/adapter") == files("whole/adapter"));
}

TEST_F(LoraFiles, AnotherBaseIsRefusedAndAMovedOneIsNot) {
  make_other_model();
  run(lora("run", "--stop-after 2"));
  run("export run --out adapter --adapter");
  run("export run --out before");
  const Files saved = files("run/checkpoints");
  for (const std::string& command :
       {lora("run", "--model other --allow-change model"), lora("new", "--model other --init-from run"),
        lora("new", "--model other --init-from adapter"), std::string("export run --out new --model other"),
        std::string("export adapter --out new --model other")}) {
    EXPECT_THAT(run(command, 2), HasSubstr("trained on another model than other"));
  }
  EXPECT_TRUE(files("run/checkpoints") == saved);
  EXPECT_FALSE(has("new"));
  run(lora("new", "--model other --init-from adapter --allow-change model"));

  fs::rename(scratch_ / "model", scratch_ / "moved");
  EXPECT_THAT(run("export run --out after", 2), AllOf(HasSubstr("no longer in"), HasSubstr("--model")));
  run("export run --out again --adapter");
  run("export run --out after --model moved");
  EXPECT_TRUE(files("after") == files("before"));
  run(lora("run", "--model moved"));
}

TEST_F(LoraFiles, ABaseThatChangedInPlaceIsNotOfferedAsTheRemedy) {
  run(lora("run", "--no-merge"));
  make_other_model();
  fs::rename(scratch_ / "other/model.safetensors", scratch_ / "model/model.safetensors");
  EXPECT_THAT(run("export run --out merged", 2), HasSubstr("from before that changed"));
}

TEST_F(LoraFiles, ARandomBaseIsNamedByItsSeed) {
  const std::string flags = "--from-scratch --precision bf16 --seed ";
  run(lora("run", flags + "3"));
  run("export run --out merged");
  EXPECT_TRUE(files("merged") == files("run/final"));
  EXPECT_THAT(run(lora("run", flags + "4 --steps 5 --allow-change seed"), 2), HasSubstr("from seed 3"));
}

TEST_F(LoraFiles, TheMergedModelCanBeLeftOutAndWrittenLater) {
  run(lora("whole"));
  EXPECT_THAT(run(lora("run", "--no-merge")), HasSubstr("spillway export run"));
  EXPECT_FALSE(has("run/final"));
  EXPECT_THAT(run(lora("run", "--no-merge")), HasSubstr("finished already; its adapter"));
  run(lora("run"));
  EXPECT_TRUE(files("run/final") == files("whole/final"));

  run(lora("run", "--no-merge --steps 5"));
  EXPECT_FALSE(has("run/final"));
  EXPECT_TRUE(files("run/final.kept") == files("whole/final"));

  run(lora("bare", "--no-merge --save-every 0"));
  EXPECT_THAT(run(lora("bare", "--save-every 0")), HasSubstr("finished already"));
  run("export bare --out merged --export-dtype fp32");
  EXPECT_TRUE(files("merged") == files("whole/final"));
}

TEST_F(LoraFiles, ARunIsMergedAtItsLastStepAlsoIfThatHasNoCheckpoint) {
  run(lora("whole"));
  run(lora("run", "--no-merge --save-every 0 --stop-after 2"));
  run(lora("run", "--no-merge --save-every 0"));
  ASSERT_EQ(checkpoints("run"), std::vector<int64_t>{2});
  run("export run --out merged --export-dtype fp32");
  EXPECT_TRUE(files("merged") == files("whole/final"));

  run(lora("whole", "--steps 6 --stop-after 5"));
  EXPECT_THAT(run("export whole --out later"), HasSubstr("step-5"));
}

TEST_F(LoraFiles, ACheckpointToStartFromGivesItsScalesAsItsAdapterDoes) {
  run(lora("first", "--lora-alpha 32 --lora-rslora --lora-target q_proj,up_proj=4 --lora-modules-to-save norm"));
  run(lora("of_adapter", "--init-from first/adapter"));
  run(lora("of_checkpoint", "--init-from first --stop-after 1"));
  run(lora("of_checkpoint"));
  EXPECT_EQ(column("of_checkpoint", "loss"), column("of_adapter", "loss"));
  EXPECT_THAT(run(lora("new", "--init-from first --lora-alpha 4"), 2), HasSubstr("--lora-alpha does not go with"));
  EXPECT_THAT(run(lora("new", "--init-from first --lora-target q_proj=2:1"), 2), HasSubstr("would scale"));

  const auto planned = [&](const std::string& flags) {
    const std::string plan = run("plan --json --device cpu --model model --placement static --seq-len 8 " + flags);
    return Json::parse(plan.substr(plan.find('{')), "the plan")["device_bytes"].number();
  };
  EXPECT_EQ(planned("--init-from first"), planned("--init-from first/adapter"));
  EXPECT_NE(planned("--init-from first"), planned("--init-from not-yet"));
}

TEST_F(LoraFiles, AnAdapterKeepsTheTemplateAndTheStopTokensOfItsRun) {
  fs::copy(scratch_ / "model", scratch_ / "chatty");
  write_file(scratch_ / "chatty/generation_config.json", R"({"eos_token_id": [2, 7]})");
  write_file(scratch_ / "model/generation_config.json", R"({"eos_token_id": 2})");
  write_file(scratch_ / "chat.jinja", "{{ messages }}");
  run(lora("run", "--model chatty --chat-template chat.jinja --eval-data rows.jsonl --keep-best"));
  const auto stops = [&](const std::string& folder) {
    return Json::read(scratch_ / folder / "generation_config.json")["eos_token_id"].items(8).size();
  };
  run("export run/best --out merged --model model");
  EXPECT_EQ(files("merged").at("chat_template.jinja"), "{{ messages }}");
  EXPECT_EQ(stops("merged"), 2U);
  run(lora("next", "--init-from run/best"));
  EXPECT_EQ(stops("next/final"), 2U);

  run("export next --adapter --out run/best --overwrite");
  EXPECT_FALSE(has("run/best/chat_template.jinja"));
}

TEST_F(LoraFiles, AMergeTakesTheTokenizerThatWasSavedWithTheAdapter) {
  run(lora("run", "--no-merge"));
  write_file(scratch_ / "model/special_tokens_map.json", R"({"eos_token": "</s>"})");
  write_file(scratch_ / "model/LICENSE", "Terms");
  write_file(scratch_ / "run/adapter/tokenizer_config.json", R"({"eos_token": "<end>", "chat_template": "{{ 1 }}"})");
  write_file(scratch_ / "run/adapter/tokenizer.json", R"({"added_tokens": [{"id": 95, "content": "<end>"}]})");
  run("export run/adapter --out merged");
  for (const char* name : {"tokenizer.json", "tokenizer_config.json"})
    EXPECT_EQ(files("merged").at(name), files("run/adapter").at(name));
  EXPECT_FALSE(has("merged/special_tokens_map.json"));
  EXPECT_TRUE(has("merged/LICENSE"));

  write_file(scratch_ / "model/chat_template.jinja", "{{ 2 }}");
  write_file(scratch_ / "run/adapter/tokenizer_config.json", "{}");
  run("export run/adapter --out merged --overwrite");
  EXPECT_EQ(files("merged").at("chat_template.jinja"), "{{ 2 }}");

  write_file(scratch_ / "run/adapter/tokenizer.json", R"({"added_tokens": [{"id": 96, "content": "<end>"}]})");
  EXPECT_THAT(run("export run/adapter --out longer", 2), HasSubstr("no rows for"));
}

TEST_F(LoraFiles, AQuantisedBaseIsMergedOnRequestAsTrainingSawIt) {
  write_file(scratch_ / "wide/config.json", R"({"model_type": "llama", "vocab_size": 96, "hidden_size": 64,
      "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2})");
  run(train("base", "--model wide --from-scratch --steps 1 --warmup 0"));
  const std::string flags = "--model base/final --precision bf16 --steps 2 ";
  run(lora("run", flags + "--base-dtype nf4"));
  EXPECT_FALSE(has("run/final"));
  EXPECT_THAT(run(lora("new", flags + "--init-from run"), 2), HasSubstr("with --base-dtype nf4"));
  EXPECT_THAT(run("inspect run/adapter --verify"), HasSubstr("a LoRA adapter for"));
  run("export run --out merged");
  run("export run/adapter --out of_adapter --export-dtype fp32");
  run(lora("run", flags + "--base-dtype nf4 --merge"));
  EXPECT_TRUE(files("merged") == files("run/final"));
  EXPECT_TRUE(files("of_adapter") == files("run/final"));
}

TEST_F(LoraFiles, ADiskThatCannotHoldTheMergedModelDoesNotFailTheRun) {
  run(lora("whole"));
  {
    const FileSizeLimit limit(fs::file_size(scratch_ / "whole/final/model.safetensors") - 1000);
    EXPECT_THAT(run(lora("run")), HasSubstr("warning: the merged model is left out"));
    run(lora("asked", "--merge"), 1);
  }
  EXPECT_FALSE(has("run/final"));
  EXPECT_TRUE(files("run/adapter") == files("whole/adapter"));
  run("export run --out merged");
  EXPECT_TRUE(files("merged") == files("whole/final"));
}

// Every later release must pass this with the fixture as it is.
TEST_F(LoraFiles, ACheckpointThatHoldsItsBaseStillExportsAndResumes) {
  fs::copy(fixture("lora/version1"), scratch_ / "v1", fs::copy_options::recursive);
  fs::copy(fixture("checkpoint_v1/rows.jsonl"), scratch_ / "v1");
  fs::copy(scratch_ / "v1/stopped", scratch_ / "run", fs::copy_options::recursive);
  run("inspect run --verify");
  run("export run --out merged");
  run("export run --out adapter --adapter");
  EXPECT_TRUE(files("merged").at("model.safetensors") == read_file(scratch_ / "v1/step-4/model.safetensors"));
  const SafetensorsReader expected(scratch_ / "v1/step-4/adapter_model.safetensors");
  const SafetensorsReader adapter(scratch_ / "adapter/adapter_model.safetensors");
  EXPECT_EQ(adapter.tensors().size(), expected.tensors().size());
  for (const StoredTensor& tensor : expected.tensors())
    EXPECT_EQ(adapter.read_all(tensor.name), expected.read_all(tensor.name));

  const std::string resume = "train --config v1/flags.toml --data v1/rows.jsonl --out run --model ";
  EXPECT_THAT(run(resume + "merged --allow-change model", 2), HasSubstr("another model"));
  EXPECT_THAT(run(resume + "v1/model --lora-rslora", 2), HasSubstr("--lora-rslora was off"));
  run(resume + "v1/model");
  EXPECT_THAT(column("run", "loss"), testing::Pointwise(testing::DoubleNear(1e-4), column("v1/whole", "loss")));
  EXPECT_TRUE(CheckpointReader(scratch_ / "run/checkpoints/step-8").record().without_base);
}

TEST_F(LoraFiles, DpoComparesWithTheAdapterThatItStartedFrom) {
  write_file(scratch_ / "pairs.jsonl", R"({"prompt_ids": [20, 3], "chosen_ids": [5, 11], "rejected_ids": [9, 9]})");
  write_file(scratch_ / "others.jsonl", R"({"prompt_ids": [7], "chosen_ids": [6, 12], "rejected_ids": [8]})");
  run(lora("first", "--lr 0.05"));
  const std::string flags = "--loss dpo --data pairs.jsonl --lora-dropout 0.3 ";
  const std::string start = "--init-from first/adapter ";
  run(lora("whole", flags + start + "--eval-data others.jsonl"));
  EXPECT_NEAR(column("whole", "reward_margin").at(0), 0, 1e-6);
  run(lora("run", flags + start + "--stop-after 2"));
  EXPECT_THAT(run(lora("run", flags + "--eval-data others.jsonl"), 2), HasSubstr("name that, an adapter"));
  run(lora("run", flags + start + "--eval-data others.jsonl"));
  EXPECT_EQ(column("run", "loss"), column("whole", "loss"));
  EXPECT_EQ(column("run", "eval_loss").back(), column("whole", "eval_loss").back());
}

}  // namespace
}  // namespace spillway::test

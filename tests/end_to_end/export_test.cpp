// What a run's exports hold, and that they and the run leave the source model alone.

#include <cmath>
#include <csignal>

#include "runtime/io/json.h"
#include "runtime/io/safetensors_writer.h"
#include "tests/end_to_end/resume_support.h"

namespace spillway::test {
namespace {

namespace fs = std::filesystem;
using testing::FloatNear;
using testing::HasSubstr;
using testing::Pointwise;

constexpr const char* kEmbedding = "model.embed_tokens.weight";
constexpr const char* kNorm = "model.norm.weight";
constexpr const char* kUp = "model.layers.1.mlp.up_proj.weight";

struct Stored {
  StoredTensor form;
  std::vector<float> values;

  bool operator==(const Stored& other) const { return form.type == other.form.type && values == other.values; }
};
using Model = std::map<std::string, Stored>;

class Exports : public RunFolderTest {
 protected:
  Model read(const std::string& folder, const char* name = "model.safetensors") const {
    const SafetensorsReader file(scratch_ / folder / name);
    Model model;
    for (const StoredTensor& tensor : file.tensors()) model[tensor.name] = {tensor, file.read_all(tensor.name)};
    return model;
  }

  // Writes in place, and returns the values as they are now stored.
  Model edit(const std::string& folder, const std::function<void(Model&)>& change) const {
    Model model = read(folder);
    change(model);
    std::vector<StoredTensor> forms;
    for (const auto& entry : model) forms.push_back(entry.second.form);
    SafetensorsWriter writer(scratch_ / folder / "model.safetensors", forms);
    for (const auto& [name, tensor] : model) writer.write(name, 0, tensor.values);
    return read(folder);
  }

  static void add_unused(Model& model) { model["mtp.weight"] = {{"mtp.weight", "F32", {3}}, {0.1F, 0.2F, -INFINITY}}; }

  static std::string brief(const std::string& out, const std::string& flags = "", const std::string& model = "model") {
    return "train --device cpu --deterministic --data rows.jsonl --seq-len 64 --batch 4 --steps 3 --seed 5 --model " +
           model + " --out " + out + " " + flags;
  }

  void expect_export_like_final(const std::string& out) const {
    run("export " + out + " --out exported --overwrite");
    EXPECT_TRUE(files("exported") == files(out + "/final")) << out;
  }
};

TEST_F(Exports, KeepASmallChangeAndEachTensorsTypeInEveryLayout) {
  const Model start = edit("model", [](Model& model) {
    for (auto& [name, tensor] : model) tensor.form.type = name == kNorm ? "F32" : "BF16";
  });
  run(brief("run"));
  expect_export_like_final("run");
  run("export run --out exact --export-dtype fp32");
  const Model final = read("run/final"), exact = read("exact");
  double kept = 0, changed = 0;
  for (const auto& [name, before] : start) {
    EXPECT_EQ(final.at(name).form.type, before.form.type) << name;
    for (size_t i = 0; i < before.values.size(); ++i) {
      const double change = exact.at(name).values[i] - before.values[i];
      kept += change * (final.at(name).values[i] - before.values[i]);
      changed += change * change;
    }
  }
  EXPECT_NEAR(kept / changed, 1, 0.15);

  // With no step left, these export the checkpoint's master weights.
  for (const std::string layout : {"--nproc 2 --tp 2", "--nproc 2 --zero 3"}) {
    fs::remove_all(scratch_ / "run/final");
    run(brief("run", layout));
    EXPECT_TRUE(files("run/final") == files("exported")) << layout;
  }
}

TEST_F(Exports, HaveFrozenAndUnusedTensorsAsStoredAfterAResumeAndWithoutTheSource) {
  const Model start = edit("model", add_unused);
  const std::string flags = std::string("--precision bf16 --save-every 1 --freeze *up_proj* --freeze ") + kEmbedding;
  run(brief("run", flags + " --stop-after 2 --nproc 2 --zero 3"));
  run(brief("run", flags));
  fs::remove_all(scratch_ / "model");
  const Model final = read("run/final");
  for (const char* name : {kEmbedding, kUp, "mtp.weight"}) EXPECT_TRUE(final.at(name) == start.at(name)) << name;
  expect_export_like_final("run");
  run("export run --out narrow --export-dtype bf16");
  EXPECT_EQ(read("narrow").at("mtp.weight").form.type, "BF16");
}

TEST_F(Exports, HaveAFrozenTensorAsTheStartingCheckpointHasIt) {
  run(brief("first"));
  run(brief("second", std::string("--init-from first --precision bf16 --freeze ") + kUp));
  EXPECT_FALSE(read("first/final").at(kUp) == read("model").at(kUp));
  EXPECT_TRUE(read("second/final").at(kUp) == read("first/final").at(kUp));
  expect_export_like_final("second");
}

TEST_F(Exports, MergeIntoTheStoredBase) {
  run(brief("run", "--precision bf16 --lora-rank 2 --lr 0"));
  EXPECT_TRUE(read("run/final") == read("model"));
  expect_export_like_final("run");
}

TEST_F(Exports, DoNotDependOnWhatHappensToTheSourceDuringTheRun) {
  edit("model", add_unused);
  write_file(scratch_ / "model/LICENSE", "Terms.");
  const std::string flags = std::string("--steps 60 --precision bf16 --freeze ") + kEmbedding;
  run(train("calm", flags));
  LiveProgram program(scratch_.path(), train("run", flags));
  const fs::path metrics = scratch_ / "run/metrics.jsonl";
  ASSERT_TRUE(program.run_until([&] { return fs::exists(metrics) && fs::file_size(metrics) > 0; }));
  program.send(SIGSTOP);
  for (const char* name : {"config.json", "model.safetensors", "LICENSE"}) write_file(scratch_ / "model" / name, "{}");
  fs::rename(scratch_ / "model", scratch_ / "moved");
  program.send(SIGCONT);
  EXPECT_EQ(program.exit_status(), 0) << program.output();
  expect_same_result("run", "calm");
}

TEST_F(Exports, NeverReplaceTheSourceWhereverItIs) {
  run(brief("run", "--lora-rank 2"));
  const Files before = files("model");
  for (const char* flags : {"", " --overwrite", " --adapter", " --adapter --overwrite"})
    run(std::string("export run --out model") + flags, 2);
  run("export run --overwrite --out run/checkpoints/step-3/model", 2);
  fs::rename(scratch_ / "model", scratch_ / "moved");
  EXPECT_THAT(run("export run --out moved --overwrite", 2), HasSubstr("the model that it came from"));
  EXPECT_TRUE(files("moved") == before);
  run("export run --out run/final --overwrite --model moved");
}

TEST_F(Exports, AModelThatDiffersInOneElementIsAnother) {
  run(train("run", "--stop-after 2"));
  edit("model", [](Model& model) { model.at(kUp).values.back() += 1; });
  EXPECT_THAT(run(train("run"), 2), HasSubstr("go on with --allow-change model"));
  run(train("run", "--allow-change model"));
  edit("model", [](Model& model) { model.at(kUp).values.back() = NAN; });
  EXPECT_THAT(run(train("other"), 2), HasSubstr("must be finite"));
}

TEST_F(Exports, AnAdapterNamesTheBaseThatItWasTrainedOn) {
  fs::copy(scratch_ / "model", scratch_ / "other");
  edit("other", [](Model& model) { model.at(kUp).values.back() += 1; });
  const auto base_of = [&](const std::string& out) {
    return fs::path(Json::read(scratch_ / out / "adapter/adapter_config.json")["base_model_name_or_path"].text())
        .filename();
  };
  run(brief("first", "--lora-rank 2 --stop-after 1"));
  EXPECT_THAT(run(brief("second", "--lora-rank 2 --init-from first", "other"), 2), HasSubstr("another model"));
  run(brief("second", "--lora-rank 2 --init-from first"));
  EXPECT_EQ(base_of("second"), "model");
}

TEST_F(Exports, TheBalanceLossIsAddedOnlyWhereTransformersOrAFlagAddsIt) {
  fs::copy(fixture("models/mixtral"), scratch_ / "experts");
  const auto norms = [&](const std::string& flags) {
    run(brief("run", "--overwrite --no-save " + flags, "experts"));
    return column("run", "grad_norm");
  };
  const std::vector<double> with = norms("--balance-loss 0.5"), without = norms("--balance-loss 0");
  EXPECT_NE(with, without);
  EXPECT_EQ(norms(""), without);
  EXPECT_EQ(norms("--from-scratch"), norms("--from-scratch --balance-loss 0.5"));
  write_file(scratch_ / "experts/config.json",
             read_file(scratch_ / "experts/config.json").insert(1, R"("output_router_logits": true,)"));
  EXPECT_EQ(norms(""), with);
  EXPECT_THAT(run(brief("dense", "--balance-loss 1"), 2), HasSubstr("this model has none"));
}

TEST_F(Exports, OfChatsStopAtTheEndOfTurnAndLoraLearnsIt) {
  write_file(scratch_ / "base/config.json",
             R"({"model_type": "llama", "vocab_size": 300, "hidden_size": 16, "intermediate_size": 16,
      "num_hidden_layers": 1, "num_attention_heads": 2, "eos_token_id": 1})");
  run(brief("random", "--from-scratch --lr 0", "base"));
  fs::copy(scratch_ / "random/final/model.safetensors", scratch_ / "base");
  fs::copy(fixture("data/model"), scratch_ / "base");
  // <|end|>, which is 3, has the head's row of <s>.
  edit("base", [](Model& model) {
    std::vector<float>& head = model.at("lm_head.weight").values;
    std::copy_n(head.begin(), 16, head.begin() + 48);
  });
  const std::string chat_template =
      "{% for m in messages %}<|turn|>{{ m.role }}: {{ m.content }}<|end|>{% endfor %}"
      "{% if add_generation_prompt %}<|turn|>assistant: {% endif %}";
  write_file(scratch_ / "chat.jinja", chat_template);
  write_file(scratch_ / "rows.jsonl",
             R"({"messages": [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Ho"}]})");
  run(brief("run", "--lora-rank 2 --chat-template chat.jinja", "base"));

  const std::vector<Json> stops = Json::read(scratch_ / "run/final/generation_config.json")["eos_token_id"].items(2);
  EXPECT_EQ(stops.front().number(), 1);
  EXPECT_EQ(stops.back().number(), 3);
  EXPECT_EQ(read_file(scratch_ / "run/final/chat_template.jinja"), chat_template);
  const Json adapter = Json::read(scratch_ / "run/adapter/adapter_config.json");
  EXPECT_EQ(adapter["trainable_token_indices"]["lm_head"].items(2).back().number(), 3);
  EXPECT_FALSE(read("run/final").at("lm_head.weight") == read("base").at("lm_head.weight"));
  expect_export_like_final("run");
}

// The tiny models have 96 rows.
class AddedTokens : public Exports {
 protected:
  void add_tokens(const std::string& model) const {
    write_file(scratch_ / model / "added_tokens.json", R"({"<a>": 96, "<b>": 97, "<unseen>": 98})");
    write_file(scratch_ / "rows.jsonl", read_file(scratch_ / "rows.jsonl") + R"({"input_ids": [96, 3, 97, 96, 4]})"
                                                                             "\n");
  }

  static std::vector<float> rows(const Stored& table, int64_t first, int64_t count) {
    const auto begin = table.values.begin() + first * table.form.shape[1];
    return {begin, begin + count * table.form.shape[1]};
  }
};

TEST_F(AddedTokens, StartAsTheMeanRowAndAreTrained) {
  add_tokens("model");
  run(brief("run", "--lr 0.01"));
  EXPECT_EQ(Json::read(scratch_ / "run/final/config.json")["vocab_size"].number(), 99);
  const Stored before = read("model").at(kEmbedding), after = read("run/final").at(kEmbedding);
  std::vector<float> mean(before.form.shape[1]);
  for (size_t i = 0; i < before.values.size(); ++i) mean[i % mean.size()] += before.values[i] / 96;
  EXPECT_THAT(rows(after, 98, 1), Pointwise(FloatNear(1e-6), mean));
  EXPECT_THAT(rows(after, 96, 1), testing::Not(Pointwise(FloatNear(1e-4), mean)));
  expect_export_like_final("run");
}

TEST_F(AddedTokens, DoNotChangeTheTensorsOfARunUnderWay) {
  run(brief("run", "--lora-rank 2 --stop-after 1"));
  write_file(scratch_ / "model/added_tokens.json", R"({"<a>": 96})");
  run(brief("run", "--lora-rank 2"));
  EXPECT_EQ(read("run/final").at(kEmbedding).form.shape[0], 96);
}

TEST_F(AddedTokens, ReachTheAdapterAsTheMergedModelHasThemInEveryLayout) {
  fs::copy(fixture("models/qwen2"), scratch_ / "tied");
  for (const std::string model : {"model", "tied"}) {
    add_tokens(model);
    const std::string flags = "--overwrite --lora-rank 2 --lr 0.01 --adam-eps 1e-4 ";
    run(brief("one", flags, model));
    const Model start = read(model), final = read("one/final"),
                adapter = read("one/adapter", "adapter_model.safetensors");
    const Json indices = Json::read(scratch_ / "one/adapter/adapter_config.json")["trainable_token_indices"];
    EXPECT_EQ(indices.keys().size(), model == "tied" ? 1 : 2);
    EXPECT_TRUE(fs::exists(scratch_ / "one/adapter/added_tokens.json"));
    for (const std::string& key : indices.keys()) {
      const std::string module = key == "lm_head" ? key : "model." + key;
      const Stored& table = final.at(module + ".weight");
      EXPECT_EQ(indices[key].items(3).front().number(), 96);
      EXPECT_EQ(rows(table, 0, 96), start.at(module + ".weight").values);
      EXPECT_NE(rows(table, 96, 1), rows(table, 98, 1));
      EXPECT_EQ(rows(table, 96, 3),
                adapter.at("base_model.model." + module + ".token_adapter.trainable_tokens_delta").values);
    }
    expect_export_like_final("one");
    run("export one --adapter --overwrite --out alone");
    EXPECT_TRUE(files("alone") == files("one/adapter"));

    for (const std::string layout : {"--nproc 2 --zero 3", "--nproc 2 --pp 2"}) {
      run(brief("two", flags + layout, model));
      for (const auto& [name, tensor] : read("two/adapter", "adapter_model.safetensors")) {
        EXPECT_THAT(tensor.values, Pointwise(FloatNear(1e-5), adapter.at(name).values)) << layout << " " << name;
      }
    }
  }
}

}  // namespace
}  // namespace spillway::test

#include "tests/end_to_end/resume_support.h"

#include <sstream>

#include "chunks/checkpoint/series.h"
#include "runtime/base/error.h"
#include "runtime/io/json.h"

namespace spillway::test {
namespace {

namespace fs = std::filesystem;

std::vector<std::string> cut(const std::string& text, char separator) {
  std::vector<std::string> parts;
  std::istringstream stream(text);
  for (std::string part; std::getline(stream, part, separator);) {
    if (!part.empty()) parts.push_back(part);
  }
  return parts;
}

std::vector<std::string> program_with(const std::string& arguments) {
  std::vector<std::string> words = cut(arguments, ' ');
  words.insert(words.begin(), program_path());
  return words;
}

}  // namespace

LiveProgram::LiveProgram(const fs::path& folder, const std::string& arguments)
    : Command(program_with(arguments), {"SPILLWAY_CACHE=" + (folder / "cache").string()}, {.folder = folder}) {}

RunFolderTest::RunFolderTest() {
  fs::create_directory(scratch_ / "model");
  for (const char* name : {"config.json", "model.safetensors"}) {
    fs::copy(fixture("models/llama") / name, scratch_ / "model");
  }
  fs::copy(fixture("models/rows.jsonl"), scratch_.path());
}

std::string RunFolderTest::train(const std::string& out, const std::string& flags) {
  std::string command = fmt::format("train --device cpu --deterministic --out {} {}", out, flags);
  for (const std::string usual : {"--model model", "--data rows.jsonl", "--seq-len 64", "--batch 3", "--steps 20",
                                  "--warmup 9", "--no-pack=true", "--lr 0.003", "--export-dtype fp32"}) {
    if (flags.find(usual.substr(0, usual.find_first_of(" =") + 1)) == std::string::npos) command += " " + usual;
  }
  return command;
}

std::string RunFolderTest::run(const std::string& arguments, int expected_status) const {
  LiveProgram program(scratch_.path(), arguments);
  EXPECT_EQ(program.exit_status(), expected_status) << arguments << "\n" << program.output();
  return program.output();
}

std::vector<std::string> RunFolderTest::history(const std::string& out) const {
  std::vector<std::string> lines = cut(read_file(scratch_ / out / "metrics.jsonl"), '\n');
  for (std::string& line : lines) line.resize(std::min(line.size(), line.find("_seconds")));
  return lines;
}

std::vector<double> RunFolderTest::column(const std::string& out, const std::string& key) const {
  std::vector<double> values;
  for (const std::string& line : cut(read_file(scratch_ / out / "metrics.jsonl"), '\n')) {
    if (const Json value = Json::parse(line, "metrics.jsonl")[key]; value.is_set()) values.push_back(value.number());
  }
  return values;
}

void RunFolderTest::expect_same_result(const std::string& out, const std::string& other) const {
  EXPECT_EQ(history(out), history(other));
  EXPECT_TRUE(files(out + "/final") == files(other + "/final")) << "the exports differ";
}

std::vector<int64_t> RunFolderTest::checkpoints(const std::string& out) const {
  return CheckpointSeries(scratch_ / out / kSeriesFolder).steps();
}

RunFolderTest::Files RunFolderTest::files(const std::string& folder) const {
  Files found;
  for (const fs::directory_entry& entry : fs::recursive_directory_iterator(scratch_ / folder)) {
    found[entry.path().lexically_relative(scratch_ / folder)] = entry.is_directory() ? "" : read_file(entry);
  }
  return found;
}

}  // namespace spillway::test

#include "tests/end_to_end/resume_support.h"

#include <fcntl.h>
#include <spawn.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <sstream>
#include <thread>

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

std::vector<char*> pointers_to(std::vector<std::string>& words) {
  std::vector<char*> pointers(words.size() + 1);
  std::ranges::transform(words, pointers.begin(), [](std::string& word) { return word.data(); });
  return pointers;
}

}  // namespace

LiveProgram::LiveProgram(const fs::path& folder, const std::string& arguments) {
  std::vector<std::string> words = cut(arguments, ' ');
  words.insert(words.begin(), program_path());
  std::vector<std::string> environment = {"SPILLWAY_CACHE=" + (folder / "cache").string()};
  for (char* const* entry = environ; *entry != nullptr; ++entry) environment.emplace_back(*entry);
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_addchdir_np(&actions, folder.c_str());
  posix_spawn_file_actions_addopen(&actions, 1, (logs_ / "output").c_str(), O_WRONLY | O_CREAT, 0600);
  posix_spawn_file_actions_adddup2(&actions, 1, 2);
  const int error = posix_spawn(&id_, words[0].c_str(), &actions, nullptr, pointers_to(words).data(),
                                pointers_to(environment).data());
  posix_spawn_file_actions_destroy(&actions);
  if (error != 0) fail("cannot start {}", words[0]);
}

LiveProgram::~LiveProgram() {
  send(SIGKILL);
  wait();
}

bool LiveProgram::has_ended(int wait_flags) {
  int status = 0;
  rusage usage = {};
  if (id_ != 0 && wait4(id_, &status, wait_flags, &usage) == id_) {
    id_ = 0;
    status_ = WIFEXITED(status) ? WEXITSTATUS(status) : -WTERMSIG(status);
    peak_bytes_ = usage.ru_maxrss * 1024;
  }
  return id_ == 0;
}

bool LiveProgram::run_until(const std::function<bool()>& condition) {
  for (; !has_ended(WNOHANG); std::this_thread::sleep_for(std::chrono::microseconds(100))) {
    if (condition()) return true;
  }
  return false;
}

void LiveProgram::send(int signal) const {
  if (id_ != 0) kill(id_, signal);
}

int LiveProgram::wait() {
  has_ended(0);
  return status_;
}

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
  EXPECT_EQ(program.wait(), expected_status) << arguments << "\n" << program.output();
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

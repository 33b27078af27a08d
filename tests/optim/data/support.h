#pragma once

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <optional>
#include <string>
#include <vector>

#include "optim/data/dataset.h"
#include "tests/support/files.h"

namespace spillway::test {

using Ids = std::vector<int32_t>;

// Sets an environment variable, or unsets it for null, and restores it afterwards.
class ScopedVariable {
 public:
  ScopedVariable(const char* name, const char* value);
  ~ScopedVariable();
  ScopedVariable(const ScopedVariable&) = delete;
  ScopedVariable& operator=(const ScopedVariable&) = delete;

 private:
  const char* name_;
  std::optional<std::string> before_;
};

// A scratch folder with a cache of its own, and options that keep rows apart and in order.
class DataTest : public testing::Test {
 protected:
  Dataset open(std::string_view content, std::string_view name = "rows.jsonl");
  std::string refusal(std::string_view content, std::string_view name = "rows.jsonl");

  ScratchFolder folder;
  ScopedVariable cache{"SPILLWAY_CACHE", (folder / "cache").c_str()};
  DataOptions options{.vocabulary = 300, .seq_len = 8, .pack = false, .shuffle = false};
  std::vector<std::string> notes;
  Notify notify = [this](const std::string& note) { notes.push_back(note); };
};

// With the tiny tokenizer in the model folder. Skipped if Python or its packages are missing.
class TokenizerTest : public DataTest {
 protected:
  void SetUp() override;
  void use_template(const std::string& name);

  // Every row of `options.sources` as text, with its targets marked.
  std::vector<std::string> shown_rows();
};

std::vector<Ids> ids_of(const Dataset& dataset);
std::vector<Ids> labels_of(const Dataset& dataset);

// A JSONL file whose row i is the id i, repeated lengths[i] times.
std::string numbered_rows(const std::vector<int>& lengths);

template <class Call>
std::string refusal_of(const Call& call) {
  try {
    call();
  } catch (const Refusal& error) {
    return error.what();
  }
  return "(not refused)";
}

}  // namespace spillway::test

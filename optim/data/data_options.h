#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <vector>

namespace spillway {

struct DataOptions {
  std::vector<std::string> sources;     // Each as --data takes it.
  std::filesystem::path model_folder;   // Holds the tokenizer. Rows of ids and token files need none.
  std::filesystem::path chat_template;  // In place of the model's.
  std::string template_date;            // As YYYY-MM-DD.
  int64_t vocabulary = 0;
  int64_t seq_len = 0;
  bool pack = true;
  bool shuffle = true;
  uint64_t seed = 0;
  bool causal = true;  // False for a model that does not shift its labels, so that a row's first can be a target.
  bool pairs = false;  // Each row has a chosen answer and a rejected one.
  bool for_evaluation = false;  // Which split of a data set is meant where none is named.
};

}  // namespace spillway

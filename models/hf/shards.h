#pragma once

#include <filesystem>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "runtime/io/safetensors_reader.h"

namespace spillway {

constexpr const char* kSingleWeightsFile = "model.safetensors";
constexpr const char* kWeightsIndexFile = "model.safetensors.index.json";

struct ShardTensor {
  const SafetensorsReader* file;
  const StoredTensor* stored;
};

// The safetensors files of a model folder, open and checked. Where there is an index, it alone says which files count
// and which of them holds each tensor.
class Shards {
 public:
  explicit Shards(const std::filesystem::path& folder);

  // The index, or the single file.
  const std::filesystem::path& listing() const { return listing_; }

  // Empty if the listing has no such name. Refuses if the index names a file that lacks the tensor.
  std::optional<ShardTensor> find(const std::string& name) const;

  // Every tensor in the files, also those that the index leaves out or places elsewhere.
  std::vector<ShardTensor> tensors() const;

  // The names of the folder's other safetensors files.
  std::vector<std::string> stray_files() const;

 private:
  std::filesystem::path listing_;
  std::map<std::string, SafetensorsReader> files_;
  std::map<std::string, const SafetensorsReader*> homes_;
};

}  // namespace spillway

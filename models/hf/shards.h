#pragma once

#include <filesystem>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "runtime/io/json.h"
#include "runtime/io/safetensors_reader.h"

namespace spillway {

constexpr const char* kSingleWeightsFile = "model.safetensors";
constexpr const char* kWeightsIndexFile = "model.safetensors.index.json";
constexpr const char* kWeightsFileKey = "transformers_weights";  // Of config.json, to name another file than these.

struct ShardTensor {
  const SafetensorsReader* file;
  const StoredTensor* stored;
};

// The safetensors files of a model folder, open and checked. As in transformers, the file that the config
// names comes first, then the single file, then the index, which alone says which files count and which holds each
// tensor.
class Shards {
 public:
  Shards(const std::filesystem::path& folder, const Json& config);

  // The index, or the single file.
  const std::filesystem::path& listing() const { return listing_; }

  // Empty if the listing has no such name. Refuses if the index names a file that lacks the tensor.
  std::optional<ShardTensor> find(const std::string& name) const;

  // Every tensor in the files, also those that the index leaves out or places elsewhere.
  std::vector<ShardTensor> tensors() const;

  // The names of the folder's other safetensors files.
  std::vector<std::string> stray_files() const;

 private:
  std::filesystem::path folder_;
  std::filesystem::path listing_;
  std::map<std::string, SafetensorsReader> files_;
  std::map<std::string, const SafetensorsReader*> homes_;
};

}  // namespace spillway

#include "models/hf/shards.h"

#include <algorithm>

#include "runtime/base/error.h"

namespace spillway {
namespace {

namespace fs = std::filesystem;

// A broken link counts, so that opening it says what is wrong.
bool is_listed(const fs::path& path) {
  std::error_code error;
  return fs::exists(fs::symlink_status(path, error));
}

std::vector<fs::path> file_names_in(const fs::path& folder) {
  std::vector<fs::path> names;
  std::error_code error;
  for (const fs::directory_entry& entry : fs::directory_iterator(folder, error))
    names.push_back(entry.path().filename());
  std::ranges::sort(names);
  return names;
}

[[noreturn]] void refuse_without_weights(const fs::path& folder) {
  const std::vector<fs::path> names = file_names_in(folder);
  for (const fs::path& name : names) {
    if (name.extension() != ".safetensors") continue;
    refuse("{} has {}, but neither {} nor {}; download or copy the missing one", folder.string(), name.string(),
           kSingleWeightsFile, kWeightsIndexFile);
  }
  for (const fs::path& name : names) {
    const fs::path kind = name.extension();
    if (name == "training_args.bin" || (kind != ".bin" && kind != ".pt" && kind != ".pth")) continue;
    refuse(
        "{} has its weights only as pickles ({}), which can run code and are never loaded; if you trust them, load the "
        "model in transformers and call save_pretrained, which writes safetensors",
        folder.string(), name.string());
  }
  refuse("{} has neither {} nor {}; download the weights, or use --from-scratch to start from random ones",
         folder.string(), kSingleWeightsFile, kWeightsIndexFile);
}

// Judged by the name alone: the file may still be a link to elsewhere, as every file in the hub's cache is.
std::string shard_name(const Json& entry) {
  const std::string text = entry.text();
  const fs::path name(text);
  if (name.empty() || name.is_absolute() || text.find('\0') != std::string::npos ||
      std::ranges::find(name, "..") != name.end()) {
    entry.reject("it must name a file inside the model's folder");
  }
  return name.lexically_normal().string();
}

std::string listing_name(const fs::path& folder, const Json& config) {
  if (config[kWeightsFileKey].is_set()) return shard_name(config[kWeightsFileKey]);
  std::error_code error;
  if (fs::is_regular_file(folder / kSingleWeightsFile, error)) return kSingleWeightsFile;
  if (is_listed(folder / kWeightsIndexFile)) return kWeightsIndexFile;
  if (!is_listed(folder / kSingleWeightsFile)) refuse_without_weights(folder);
  return kSingleWeightsFile;
}

}  // namespace

Shards::Shards(const fs::path& folder, const Json& config) : folder_(folder) {
  const std::string listing = listing_name(folder, config);
  listing_ = folder / listing;
  if (!listing.ends_with(".index.json")) {
    const SafetensorsReader& file = files_.try_emplace(listing, listing_).first->second;
    for (const StoredTensor& tensor : file.tensors()) homes_[tensor.name] = &file;
    return;
  }
  const Json map = Json::read(listing_)["weight_map"];
  const std::vector<std::string> tensors = map.keys();
  if (tensors.empty()) map.reject("it must give the file of each tensor");
  for (const std::string& tensor : tensors) {
    const std::string name = shard_name(map[tensor]);
    if (!files_.contains(name) && !is_listed(folder / name)) {
      refuse("{} is missing, though {} lists it; download or copy it again", (folder / name).string(),
             kWeightsIndexFile);
    }
    homes_[tensor] = &files_.try_emplace(name, folder / name).first->second;
  }
}

std::optional<ShardTensor> Shards::find(const std::string& name) const {
  const auto home = homes_.find(name);
  if (home == homes_.end()) return std::nullopt;
  const StoredTensor* stored = home->second->find(name);
  if (stored == nullptr) {
    refuse("{} has no tensor {}, though {} places it there; take all the files from one revision of the model",
           home->second->path().string(), name, kWeightsIndexFile);
  }
  return ShardTensor{home->second, stored};
}

std::vector<ShardTensor> Shards::tensors() const {
  std::vector<ShardTensor> all;
  for (const auto& [name, file] : files_) {
    for (const StoredTensor& stored : file.tensors()) all.push_back({&file, &stored});
  }
  return all;
}

std::vector<std::string> Shards::stray_files() const {
  std::vector<std::string> stray;
  for (const fs::path& name : file_names_in(folder_)) {
    if (name.extension() == ".safetensors" && !files_.contains(name.string())) stray.push_back(name.string());
  }
  return stray;
}

}  // namespace spillway

#include "models/hf/export.h"

#include <algorithm>
#include <array>
#include <future>
#include <nlohmann/json.hpp>

#include "models/hf/config.h"
#include "models/hf/destination.h"
#include "models/hf/rounding.h"
#include "models/hf/source_layout.h"
#include "runtime/base/error.h"
#include "runtime/io/replace.h"
#include "runtime/io/safetensors_writer.h"

namespace spillway {
namespace {

namespace fs = std::filesystem;

constexpr int64_t kPieceElements = 2 * kMiB;
constexpr int64_t kBytesPerEntry = 512;  // A tensor's lines in a header and the index, generously.

// A tensor is never split, so one that is larger than the limit gets a shard to itself.
std::vector<std::vector<StoredTensor>> split(const std::vector<StoredTensor>& tensors, int64_t max_bytes) {
  std::vector<std::vector<StoredTensor>> shards(1);
  int64_t filled = 0;
  for (const StoredTensor& tensor : tensors) {
    if (!shards.back().empty() && filled + tensor.bytes > max_bytes) {
      shards.emplace_back();
      filled = 0;
    }
    shards.back().push_back(tensor);
    filled += tensor.bytes;
  }
  return shards;
}

void write_shard(const fs::path& path, const std::vector<StoredTensor>& shard, const ExportedTensors& all,
                 const TensorSource& values) {
  std::map<std::string, ShardTensor> unused;
  for (const ShardTensor& tensor : all.unused) unused.emplace(tensor.stored->name, tensor);
  SafetensorsWriter writer(path, shard, {{"format", "pt"}});
  std::array<std::vector<float>, 2> buffers;
  std::future<void> writing;  // Declared last, so that on an error it is waited for while what it uses still lives.
  int turn = 0;
  for (const StoredTensor& tensor : shard) {
    const auto passing = unused.find(tensor.name);
    const bool used = passing == unused.end();
    if (!used && passing->second.stored->type == tensor.type) {
      writer.copy(*passing->second.file, *passing->second.stored);
      continue;
    }
    const TensorSource& source = used ? values : *passing->second.file;
    const DType type = dtype_of_stored(tensor.type).value_or(all.type);
    const int64_t count = element_count(tensor.shape);
    for (int64_t first = 0; first < count; first += kPieceElements, turn ^= 1) {
      std::vector<float>& piece = buffers[turn];
      piece.reserve(kPieceElements);
      piece.resize(std::min(kPieceElements, count - first));
      source.read(tensor.name, first, piece);
      if (writing.valid()) writing.get();
      writing = std::async(std::launch::async, [&writer, &tensor, &piece, first, type, used, seed = all.seed] {
        if (used) require_finite_in(type, tensor.name, piece);
        round_randomly(piece, type, seed, tensor.name, first);
        writer.write(tensor.name, first, piece);
      });
    }
  }
  if (writing.valid()) writing.get();
  writer.finish();
}

void write_weights(const fs::path& folder, const ExportedTensors& tensors, const TensorSource& values) {
  const std::vector<std::vector<StoredTensor>> shards = split(tensors.as_stored(), tensors.max_shard_bytes);
  if (shards.size() == 1) return write_shard(folder / kSingleWeightsFile, shards[0], tensors, values);
  std::map<std::string, std::string> files;
  int64_t elements = 0;
  for (size_t i = 0; i < shards.size(); ++i) {
    const std::string name = fmt::format("model-{:05}-of-{:05}.safetensors", i + 1, shards.size());
    write_shard(folder / name, shards[i], tensors, values);
    for (const StoredTensor& tensor : shards[i]) {
      files[tensor.name] = name;
      elements += element_count(tensor.shape);
    }
  }
  const nlohmann::json metadata = {{"total_parameters", elements}, {"total_size", tensors.bytes()}};
  write_text(folder / kWeightsIndexFile, nlohmann::json{{"metadata", metadata}, {"weight_map", files}}.dump(2) + "\n");
}

// Such as a model card or a .git folder. Hard links cost nothing and leave the earlier export whole.
void keep_added_files(const fs::path& earlier, const fs::path& staging) {
  if (!fs::exists(earlier)) return;
  for (const fs::directory_entry& entry : fs::directory_iterator(earlier)) {
    const fs::path name = entry.path().filename();
    // Terms that the source does not have are the user's own, or still bind.
    if (fs::exists(staging / name) || (is_part_of_export(name) && !states_terms(name))) continue;
    constexpr auto kWhole = fs::copy_options::recursive | fs::copy_options::copy_symlinks;
    std::error_code cannot_link;
    if (!entry.is_symlink()) fs::copy(entry, staging / name, kWhole | fs::copy_options::create_hard_links, cannot_link);
    if (!entry.is_symlink() && !cannot_link) continue;
    fs::remove_all(staging / name);
    fs::copy(entry, staging / name, kWhole);
  }
}

void check_destination(const ModelFiles& files, const fs::path& out) {
  check_apart(files.location(), out);
  check_model_destination(out);
}

}  // namespace

std::vector<StoredTensor> ExportedTensors::as_stored() const {
  std::vector<StoredTensor> stored;
  const auto add = [&](const std::string& name, const Shape& shape) {
    const DType its = other_types.contains(name) ? other_types.at(name) : type;
    stored.push_back({name, stored_name_of(its), shape, 0, element_count(shape) * size_of(its)});
  };
  for (const TensorInfo& tensor : model) add(tensor.name, tensor.shape);
  for (const ShardTensor& tensor : unused) {
    if (dtype_of_stored(tensor.stored->type)) {
      add(tensor.stored->name, tensor.stored->shape);
    } else {
      stored.push_back(*tensor.stored);
    }
  }
  return stored;
}

int64_t ExportedTensors::bytes() const {
  int64_t total = 0;
  for (const StoredTensor& tensor : as_stored()) total += tensor.bytes;
  return total;
}

void check_export(const ModelFiles& files, const fs::path& out, const ExportedTensors& tensors) {
  check_destination(files, out);
  const SourceLayout layout(files.config(), tensors, nullptr);
  const int64_t entries = std::ssize(layout.tensors().model) + std::ssize(layout.tensors().unused);
  require_free_disk(out, files.bytes() + layout.tensors().bytes() + entries * kBytesPerEntry, "the export");
}

void export_model(const ModelFiles& files, const fs::path& out, const ExportedTensors& tensors,
                  const TensorSource& values) try {
  check_destination(files, out);
  StagedFolder staged(out);  // It frees the disk that a killed export still holds, and may bring back an earlier one.
  check_export(files, out, tensors);
  ModelFiles exported = files;
  exported.set(kConfigFile, exported_config(files.config(), tensors.type));
  exported.write_to(staged.path());
  const SourceLayout layout(files.config(), tensors, &values);
  write_weights(staged.path(), layout.tensors(), layout);
  keep_added_files(out, staged.path());
  staged.commit();
} catch (const fs::filesystem_error& error) {
  fail("cannot export to {}: {}: {}", out.string(), error.path1().string(), error.code().message());
}

}  // namespace spillway

#include "models/hf/export.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <future>

#include "models/hf/companions.h"
#include "models/hf/config.h"
#include "models/hf/export_config.h"
#include "models/hf/shards.h"
#include "runtime/base/error.h"
#include "runtime/io/replace.h"
#include "runtime/io/safetensors_writer.h"

namespace spillway {
namespace {

namespace fs = std::filesystem;

constexpr int64_t kPieceElements = 2 * kMiB;
constexpr int64_t kBytesPerEntry = 512;  // A tensor's lines in a header and the index, generously.

int64_t elements_of(const std::vector<TensorInfo>& tensors) {
  int64_t elements = 0;
  for (const TensorInfo& tensor : tensors) elements += element_count(tensor.shape);
  return elements;
}

// A tensor is never split, so one that is larger than the limit gets a shard to itself.
std::vector<std::vector<StoredTensor>> split(const std::vector<TensorInfo>& tensors, DType type, int64_t max_bytes) {
  std::vector<std::vector<StoredTensor>> shards(1);
  int64_t filled = 0;
  for (const TensorInfo& tensor : tensors) {
    const int64_t bytes = element_count(tensor.shape) * size_of(type);
    if (!shards.back().empty() && filled + bytes > max_bytes) {
      shards.emplace_back();
      filled = 0;
    }
    shards.back().push_back({tensor.name, stored_name_of(type), tensor.shape});
    filled += bytes;
  }
  return shards;
}

void check_fits_fp16(const std::string& name, std::span<const float> values) {
  constexpr float kRoundsToInfinity = 65520;
  for (const float value : values) {
    if (std::abs(value) >= kRoundsToInfinity) {
      fail("tensor {} holds {}, which is too large for fp16; use --export-dtype bf16 or fp32", name, value);
    }
  }
}

void write_shard(const fs::path& path, const std::vector<StoredTensor>& tensors, const TensorSource& values,
                 DType type) {
  SafetensorsWriter writer(path, tensors, {{"format", "pt"}});
  std::array<std::vector<float>, 2> buffers;
  std::future<void> writing;  // Declared last, so that on an error it is waited for while what it uses still lives.
  int turn = 0;
  for (const StoredTensor& tensor : tensors) {
    const int64_t count = element_count(tensor.shape);
    for (int64_t first = 0; first < count; first += kPieceElements, turn ^= 1) {
      std::vector<float>& piece = buffers[turn];
      piece.reserve(kPieceElements);
      piece.resize(std::min(kPieceElements, count - first));
      values.read(tensor.name, first, piece);
      if (writing.valid()) writing.get();
      writing = std::async(std::launch::async, [&writer, &tensor, &piece, first, type] {
        if (type == DType::kFp16) check_fits_fp16(tensor.name, piece);
        writer.write(tensor.name, first, piece);
      });
    }
  }
  if (writing.valid()) writing.get();
  writer.finish();
}

void write_weights(const fs::path& folder, const std::vector<TensorInfo>& tensors, const TensorSource& values,
                   DType type, int64_t max_shard_bytes) {
  const std::vector<std::vector<StoredTensor>> shards = split(tensors, type, max_shard_bytes);
  if (shards.size() == 1) return write_shard(folder / kSingleWeightsFile, shards[0], values, type);
  std::map<std::string, std::string> files;
  for (size_t i = 0; i < shards.size(); ++i) {
    const std::string name = fmt::format("model-{:05}-of-{:05}.safetensors", i + 1, shards.size());
    write_shard(folder / name, shards[i], values, type);
    for (const StoredTensor& tensor : shards[i]) files[tensor.name] = name;
  }
  write_text(folder / kWeightsIndexFile, exported_index(files, elements_of(tensors), type));
}

bool is_part_of_export(const fs::path& name) {
  const bool shard = name.native().starts_with("model-") && name.extension() == ".safetensors";
  return shard || name == kSingleWeightsFile || name == kWeightsIndexFile || name == kConfigFile || is_companion(name);
}

// Such as a model card or a .git folder. Hard links cost nothing and leave the earlier export whole.
void keep_added_files(const fs::path& earlier, const fs::path& staging) {
  if (!fs::exists(earlier)) return;
  for (const fs::directory_entry& entry : fs::directory_iterator(earlier)) {
    const fs::path name = entry.path().filename();
    if (is_part_of_export(name)) continue;
    constexpr auto kWhole = fs::copy_options::recursive | fs::copy_options::copy_symlinks;
    std::error_code cannot_link;
    if (!entry.is_symlink()) fs::copy(entry, staging / name, kWhole | fs::copy_options::create_hard_links, cannot_link);
    if (!entry.is_symlink() && !cannot_link) continue;
    fs::remove_all(staging / name);
    fs::copy(entry, staging / name, kWhole);
  }
}

void check_destination(const fs::path& source_folder, const fs::path& out) {
  std::error_code error;
  if (!fs::exists(out, error)) return;
  if (fs::equivalent(source_folder, out, error)) {
    refuse("the export would replace the model that it came from, {}; write it elsewhere", out.string());
  }
  if (!fs::is_directory(out, error) || (!fs::is_empty(out, error) && !fs::exists(out / kConfigFile, error))) {
    refuse("{} exists and is not a model folder; move it, or write the export elsewhere", out.string());
  }
}

}  // namespace

void check_export(const fs::path& source_folder, const fs::path& out, const std::vector<TensorInfo>& tensors,
                  DType type) {
  int64_t bytes = std::ssize(exported_config(source_folder, type));
  check_destination(source_folder, out);
  bytes += elements_of(tensors) * size_of(type) + std::ssize(tensors) * kBytesPerEntry;
  for (const fs::path& name : companions_in(source_folder)) bytes += File::open(source_folder / name).size();
  require_free_disk(out, bytes, "the export");
}

void export_model(const fs::path& source_folder, const fs::path& out, const std::vector<TensorInfo>& tensors,
                  const TensorSource& values, DType type, int64_t max_shard_bytes) try {
  // First, since it frees the disk that a killed export still holds.
  StagedFolder staged(out);
  check_export(source_folder, out, tensors, type);
  write_text(staged.path() / kConfigFile, exported_config(source_folder, type));
  copy_companions(source_folder, staged.path());
  write_weights(staged.path(), tensors, values, type, max_shard_bytes);
  keep_added_files(out, staged.path());
  staged.commit();
} catch (const fs::filesystem_error& error) {
  fail("cannot export to {}: {}: {}", out.string(), error.path1().string(), error.code().message());
}

}  // namespace spillway

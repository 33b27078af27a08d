#pragma once

#include <atomic>
#include <filesystem>
#include <unordered_map>

#include "chunks/checkpoint/block_cache.h"
#include "chunks/checkpoint/manifest.h"
#include "runtime/io/file.h"

namespace spillway {

// Reads any range of a tensor from whatever pieces a checkpoint has. Every byte is verified as it is read, and damage
// throws DamagedCheckpoint. Several threads may read at once.
class CheckpointReader {
 public:
  // Verifies the manifest, the size of every file, and all that is not a tensor's bytes. With `fields`, files that
  // hold only other fields are left alone and may be absent.
  explicit CheckpointReader(std::filesystem::path folder, std::span<const Field> fields = kSavedFields);

  const std::filesystem::path& folder() const { return folder_; }
  const Manifest& manifest() const { return manifest_; }
  const RunRecord& record() const { return manifest_.record; }

  bool has(Field field, const std::string& tensor) const;
  void read(Field field, const std::string& tensor, int64_t first, std::span<float> out) const;

  // Reads every piece.
  void verify() const;

  // Refuses unless it has just these tensors, with these shapes.
  void require_tensors(std::span<const TensorInfo> tensors) const;

  int64_t bytes_read() const { return bytes_read_; }  // Of pieces, so far.

 private:
  struct Tensor {
    Shape shape;
    std::array<std::vector<size_t>, kSavedFields.size()> pieces;
  };

  void open_files(std::span<const Field> fields);
  void read_block(size_t piece, int64_t block, BlockCache::Bytes& bytes) const;

  std::filesystem::path folder_;
  Manifest manifest_;
  std::unordered_map<std::string, Tensor> tensors_;
  std::unordered_map<std::string, File> files_;
  mutable BlockCache cache_;
  mutable std::atomic<int64_t> bytes_read_ = 0;
};

// One field of a checkpoint's tensors.
class CheckpointSource final : public TensorSource {
 public:
  CheckpointSource(const CheckpointReader& checkpoint, Field field) : checkpoint_(checkpoint), field_(field) {}
  void read(const std::string& name, int64_t first, std::span<float> out) const override {
    checkpoint_.read(field_, name, first, out);
  }

 private:
  const CheckpointReader& checkpoint_;
  Field field_;
};

// What there is of a checkpoint that is opened for its weights alone.
constexpr std::array<Field, 1> kWeightsOnly = {Field::kWeight};

// Sets the weights, and the moments that the checkpoint was opened with; other moments become zero. After damage, or a
// weight that is not finite, some of the state has changed, and another load sets it all again.
// With `wanted`, the weights of other tensors stay as they are.
void load_checkpoint(const CheckpointReader& checkpoint, ChunkManager& chunks,
                     const std::function<bool(const std::string&)>& wanted = {});

}  // namespace spillway

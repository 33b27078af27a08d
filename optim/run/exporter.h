#pragma once

#include "models/adapters/peft.h"
#include "models/hf/export.h"
#include "optim/run/stored_tensors.h"
#include "optim/session/blueprint.h"

namespace spillway {

// In a checkpoint's model folder, where they are not empty.
constexpr const char* kUnusedFile = "unused.safetensors";
constexpr const char* kOtherTypesFile = "export_types.json";
constexpr const char* kExcerptFile = "base_excerpt.safetensors";

// Among its settings.
constexpr const char* kSourceFolder = "model-folder";
constexpr const char* kExportSeed = "export-seed";

// One that is empty is not written.
struct ExportFolders {
  std::filesystem::path model;
  std::filesystem::path adapter;   // Only a LoRA run has one.
  bool model_is_optional = false;  // A disk that has no room for it is then only a warning.
};

// Without a `type`, each keeps the one that it is stored in.
ExportedTensors tensors_to_export(const std::vector<TensorInfo>& all, const SourceModel::Weights& weights,
                                  std::vector<ShardTensor> unused, std::optional<DType> type, uint64_t seed);

// Turns a session's weights into Hugging Face folders, and gives checkpoints what they need to be exported later.
class Exporter {
 public:
  // Both must outlive it.
  Exporter(const Blueprint& blueprint, const SourceModel::Weights& weights);

  // Of the disk: what these exports cannot do without, and for each checkpoint beyond the session's own state.
  int64_t bytes(const ExportFolders& folders) const;
  int64_t checkpoint_bytes() const;

  // All ranks call it whenever the session has been loaded, with the checkpoint that it came from, if any. It copies
  // what exports need and the session lacks to the disk of --out, or else of TMPDIR.
  void hold(const std::filesystem::path& checkpoint);
  int64_t held_bytes() const { return lora_.rank > 0 ? 0 : stored_.bytes(); }  // That a run should have room for.

  // Refuses what write() would refuse, and writes nothing.
  void check(const ExportFolders& folders) const;

  // All ranks call it, and the first writes. There it returns whether the model was written.
  bool write(Session& session, const ExportFolders& folders) const;

  // For a checkpoint: its tensors, and what goes into its manifest and its folder. The last may run on another thread.
  RankState with_stored(RankState state) const;
  void describe(RunRecord& record) const;
  void add_model_files(const std::filesystem::path& checkpoint) const;

 private:
  bool merges_from_source() const;
  bool has_room(const ExportFolders& folders, std::string_view otherwise) const;
  ExportedTensors exported_tensors() const;

  const Blueprint& blueprint_;
  const SourceModel::Weights& weights_;
  Lora lora_;
  StoredTensors stored_;
  AdapterBase base_;
  BaseExcerpt excerpt_;
  bool holds_base_ = false;
};

}  // namespace spillway

#pragma once

#include "models/adapters/peft.h"
#include "models/hf/export.h"
#include "optim/run/stored_tensors.h"
#include "optim/session/blueprint.h"

namespace spillway {

// One that is empty is not written.
struct ExportFolders {
  std::filesystem::path model;
  std::filesystem::path adapter;  // Only a LoRA run has one.
};

// Turns a session's weights into Hugging Face folders, and gives checkpoints what they need to be exported later.
class Exporter {
 public:
  // Both must outlive it. Refuses a LoRA run whose --init-from was trained on another base than --model.
  Exporter(const Blueprint& blueprint, const SourceModel::Weights& weights);

  // Of the disk: for the model's folder, for hold(), and for each checkpoint beyond the session's own state.
  int64_t bytes() const;
  int64_t held_bytes() const { return stored_.bytes(); }
  int64_t checkpoint_bytes() const;

  // All ranks call it whenever the session has been loaded, with the checkpoint that it came from, if any. It copies
  // what exports need and the session lacks to the disk of --out, or else of TMPDIR.
  void hold(const std::filesystem::path& checkpoint);

  // Refuses what write() would refuse, and writes nothing.
  void check(const ExportFolders& folders) const;

  // All ranks call it, and the first writes.
  void write(Session& session, const ExportFolders& folders) const;

  // For a checkpoint: its tensors, and what goes into its manifest and its folder. The last may run on another thread.
  RankState with_stored(RankState state) const;
  void describe(RunRecord& record) const;
  void add_model_files(const std::filesystem::path& checkpoint) const;

 private:
  void check_base_of(const CheckpointReader& start) const;
  void take_base_of(const CheckpointReader& start);
  ExportedTensors exported_tensors() const;

  const Blueprint& blueprint_;
  const SourceModel::Weights& weights_;
  StoredTensors stored_;
  AdapterBase base_;
  std::string base_tensors_;  // Their fingerprint.
};

// The same exports from a checkpoint alone.
class CheckpointExporter {
 public:
  explicit CheckpointExporter(const std::filesystem::path& checkpoint);

  bool has_adapter() const;
  void write_adapter(const std::filesystem::path& out) const;
  // Without a type, in those that the run would give its tensors.
  void write_model(const std::filesystem::path& out, std::optional<DType> type, int64_t max_shard_bytes) const;

 private:
  std::string recorded(const std::string& key) const;
  Lora lora() const;
  void check_apart_from_source(const std::filesystem::path& out) const;

  CheckpointReader checkpoint_;
  ModelFiles files_;
};

}  // namespace spillway

#pragma once

// The exports of a run that is over, or elsewhere: from a checkpoint, or from an adapter's folder.

#include "chunks/checkpoint/reader.h"
#include "models/hf/export.h"
#include "optim/session/source_model.h"

namespace spillway {

struct ModelExport {
  std::filesystem::path out;
  std::optional<DType> type;  // Left out, tensors get those that the run would give them.
  int64_t max_shard_bytes = kDefaultShardBytes;
  std::string base;  // Where a LoRA run's base is now, if not where it was.
  Notify notify;
};

class CheckpointExporter {
 public:
  explicit CheckpointExporter(const std::filesystem::path& checkpoint);

  bool has_adapter() const;
  void write_adapter(const std::filesystem::path& out) const;
  // If the checkpoint has only an adapter, it reads the base once to recognise it, and once more to merge.
  void write_model(const ModelExport& request) const;

 private:
  std::string recorded(const std::string& key) const;
  Lora lora() const;
  void check_apart_from_source(const std::filesystem::path& out) const;

  CheckpointReader checkpoint_;
  ModelFiles files_;
  ModelConfig config_;
};

// Writes the base of a PEFT adapter with that added in.
void merge_adapter(const std::filesystem::path& folder, const ModelExport& request);

}  // namespace spillway

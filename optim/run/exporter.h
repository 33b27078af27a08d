#pragma once

#include "chunks/checkpoint/manifest.h"
#include "optim/session/blueprint.h"

namespace spillway {

// The folder within a checkpoint that has the model's config and tokenizer, so that it can be exported alone.
constexpr const char* kModelFilesFolder = "model";

// One that is empty is not written.
struct ExportFolders {
  std::filesystem::path model;
  std::filesystem::path adapter;  // Only a LoRA run has one.
};

// Turns a session's weights into Hugging Face folders, and gives checkpoints what they need to be exported later.
class Exporter {
 public:
  // Both must outlive it.
  Exporter(const Blueprint& blueprint, const SourceModel::Weights& weights);

  int64_t bytes() const;  // Of the model's folder.

  // Refuses what write() would refuse, and writes nothing.
  void check(const ExportFolders& folders) const;

  // All ranks call it, and the first writes.
  void write(Session& session, const ExportFolders& folders) const;

  // For a checkpoint: what goes into its manifest, and into its folder. The second may run on another thread.
  void describe(RunRecord& record) const;
  void add_model_files(const std::filesystem::path& checkpoint) const;

 private:
  const Blueprint& blueprint_;
  DType type_;
};

}  // namespace spillway

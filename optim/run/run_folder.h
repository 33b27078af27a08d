#pragma once

#include <filesystem>
#include <optional>

#include "chunks/checkpoint/series.h"
#include "optim/run/run_settings.h"
#include "runtime/io/file.h"

namespace spillway {

// The folder that --out names. One process at a time has it, by a lock that ends with the process.
class RunFolder {
 public:
  explicit RunFolder(std::filesystem::path path);

  // Takes the lock if the folder exists, and changes nothing. Only the rank that calls this may call what changes it.
  void claim();

  const std::filesystem::path& path() const { return path_; }
  std::filesystem::path final_model() const { return path_ / "final"; }
  std::filesystem::path metrics() const { return path_ / "metrics.jsonl"; }
  std::filesystem::path tensorboard() const { return path_ / "tensorboard"; }
  CheckpointSeries checkpoints() const { return CheckpointSeries(path_ / kSeriesFolder); }

  // Whether just this run has ended here, and its model is still there. Refuses if another has, and left no checkpoint
  // to go on from.
  bool holds_finished(const RunSettings& settings, const Settings& options) const;

  void clear_leftovers() const;  // Of a killed process, so that their room counts as free.
  void create();
  void mark_unfinished() const;
  void mark_finished(const RunSettings& settings, const Settings& options) const;

 private:
  std::filesystem::path marker() const { return path_ / "finished.json"; }
  void lock();

  std::filesystem::path path_;
  std::optional<File> lock_;
};

}  // namespace spillway

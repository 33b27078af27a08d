#pragma once

#include <cstdint>
#include <filesystem>
#include <vector>

namespace spillway {

constexpr const char* kSeriesFolder = "checkpoints";  // Within a run's folder.
constexpr const char* kModelFolder = "model";         // Within a checkpoint: the model's config and tokenizer.

// A folder of checkpoints named step-N. Only the run that owns it may change it.
class CheckpointSeries {
 public:
  explicit CheckpointSeries(std::filesystem::path folder) : folder_(std::move(folder)) {}

  const std::filesystem::path& folder() const { return folder_; }
  std::filesystem::path path_of(int64_t step) const;

  // The newest first. The folder need not exist.
  std::vector<int64_t> steps() const;

  // Of those up to `newest`, keeps the last `count`.
  void keep_last(int64_t count, int64_t newest) const;

  // Takes a damaged one out of the series without deleting it. Returns where it is now.
  std::filesystem::path set_aside(int64_t step) const;

  // Deletes what a killed process had half written or half deleted.
  void clear_leftovers() const;

 private:
  std::filesystem::path folder_;
};

// `path` itself if it is a checkpoint; the newest if it is a series or a run's folder. Refuses anything else.
std::filesystem::path find_checkpoint(const std::filesystem::path& path);

}  // namespace spillway

#pragma once

#include <filesystem>
#include <optional>

#include "chunks/checkpoint/series.h"
#include "optim/run/run_lock.h"
#include "optim/run/run_settings.h"

namespace spillway {

// The folder that --out names. It knows which of the results in it this run wrote, and replaces no others.
class RunFolder {
 public:
  // With `overwrite`, what the folder holds counts for nothing, and begin() deletes it.
  RunFolder(std::filesystem::path path, bool overwrite);

  // Takes the lock if the folder exists. Only the rank that calls this may call what changes the folder.
  void claim();
  bool stop_requested() const { return lock_ && lock_->stop_requested(); }

  const std::filesystem::path& path() const { return path_; }
  std::filesystem::path final_model() const { return path_ / "final"; }
  std::filesystem::path adapter() const { return path_ / "adapter"; }
  std::filesystem::path best_model() const { return path_ / "best"; }
  std::filesystem::path best_record() const { return path_ / "best.json"; }
  std::filesystem::path metrics() const { return path_ / "metrics.jsonl"; }
  std::filesystem::path tensorboard() const { return path_ / "tensorboard"; }
  CheckpointSeries checkpoints() const { return CheckpointSeries(path_ / kSeriesFolder); }
  CheckpointSeries diverged() const { return CheckpointSeries(path_ / "diverged"); }

  // The steps to resume from, the newest first.
  std::vector<int64_t> saved_steps() const;

  // What the run recorded of itself when it last saved or ended. Empty for a new run.
  RunSettings earlier_settings() const;
  bool has_ended() const;

  // Whether just this run has ended here, and its model is still there. Refuses if another has, and left no checkpoint
  // to go on from. `request` is from whole_request(). A run that left only its adapter has not finished if it now
  // `wants_model`, and has a checkpoint to write that from.
  bool holds_finished(const RunSettings& request, bool wants_model) const;

  // Refuses if the run would replace a result that it did not write, or if --overwrite would delete one of its inputs.
  void require_own_results(const RunSettings& request, const Settings& options) const;

  void clear_leftovers() const;  // Of a killed process, so that their room counts as free.
  void create();

  // From here on the folder is this run's.
  void begin(const RunSettings& request);

  // Call the first before these folders are written, and the second after. What has appeared there that is not known as
  // the run's own is moved aside. An empty path stands for none.
  void make_way_for(const std::vector<std::filesystem::path>& results, const Notify& notify) const;
  void record_results(const std::vector<std::filesystem::path>& results) const;
  // For a run that ends with only its adapter. A merged model of an earlier step is moved aside.
  void record_no_model(const Notify& notify) const;
  void mark_finished(RunSettings recorded, int64_t step) const;

  // Whether adapter() is of a later step than every checkpoint, because the last was not asked for or found no room.
  bool adapter_is_newest() const;

 private:
  std::filesystem::path finished() const { return path_ / "finished.json"; }
  std::filesystem::path ledger() const { return path_ / ".spillway-run.json"; }
  std::vector<std::filesystem::path> all_results() const;
  void require_inputs_outside(const Settings& options) const;

  std::filesystem::path path_;
  bool overwrite_;
  std::optional<RunLock> lock_;
};

// With the flags that may change on a resume, but that ask for another result.
RunSettings whole_request(RunSettings settings, const Settings& options);

}  // namespace spillway

#pragma once

#include "chunks/checkpoint/saver.h"
#include "optim/run/exporter.h"
#include "optim/run/reference.h"
#include "optim/run/run_folder.h"
#include "optim/run/run_record.h"
#include "runtime/base/stopwatch.h"

namespace spillway {

// Whether the run saves without being stopped.
inline bool saves_regularly(const Settings& options) { return !options.no_save && options.save_every != 0; }

// What the plan leaves of the host's budget, and so all that a background save may take.
int64_t spare_host_bytes(const Blueprint& blueprint, const Plan& plan);

// Of one checkpoint of this run; 0 if it writes none.
int64_t run_checkpoint_bytes(const Blueprint& blueprint);

// Refuses unless the disk has room for the checkpoints that will exist at one time, and for the export.
void check_disk_for_run(const Blueprint& blueprint, const Plan& plan, const RunFolder& folder, int64_t steps_left,
                        int64_t export_bytes, int64_t added_to_checkpoint);

// When a run saves: every so many steps or, by default, every so many minutes.
class Checkpointing {
 public:
  // All but the settings must outlive it.
  Checkpointing(const Blueprint& blueprint, Session& session, const RunFolder& folder, const Exporter& exporter,
                const Reference& reference, RunSettings settings, int64_t total_steps);

  // Call it after each step but the last. If it says so, call one of the next two.
  bool is_due(double step_seconds);
  void save_in_background(const LoopState& loop);  // Where there is memory for that.
  void skip() { since_save_.lap(); }

  // Returns once the present step is committed.
  void save_now(const LoopState& loop);

  // The same, but apart from the run's checkpoints, so that none of those is rotated away. Returns where.
  std::filesystem::path save_diverged(const LoopState& loop);

  void wait() { saver_.wait(); }

 private:
  RankState state() const;
  const RunRecord& record(const LoopState& loop);

  const Blueprint& blueprint_;
  Session& session_;
  const Exporter& exporter_;
  RunRecord record_;  // Its step is the last that was saved.
  int64_t total_steps_;
  int64_t snapshot_bytes_;
  Stopwatch since_save_;
  CheckpointSeries diverged_;
  SaverOptions saver_options_;
  CheckpointSaver saver_;
};

}  // namespace spillway

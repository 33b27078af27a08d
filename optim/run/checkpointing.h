#pragma once

#include "chunks/checkpoint/saver.h"
#include "optim/run/data_position.h"
#include "optim/run/exporter.h"
#include "optim/run/run_folder.h"
#include "runtime/base/stopwatch.h"

namespace spillway {

// Whether the run saves without being stopped.
inline bool saves_regularly(const Settings& options) { return !options.no_save && options.save_every != 0; }

// What the plan leaves of the host's budget, and so all that a background save may take.
int64_t spare_host_bytes(const Blueprint& blueprint, const Plan& plan);

// Of one checkpoint of this run; 0 if it writes none.
int64_t run_checkpoint_bytes(const Blueprint& blueprint);

// Refuses unless the disk has room for the checkpoints that will exist at one time, and for the export.
void check_disk_for_run(const Blueprint& blueprint, const Plan& plan, const CheckpointSeries& series,
                        int64_t steps_left, int64_t export_bytes);

// When a run saves: every so many steps or, by default, every so many minutes.
class Checkpointing {
 public:
  // The blueprint, the session and the exporter must outlive it.
  Checkpointing(const Blueprint& blueprint, Session& session, const RunFolder& folder, const Exporter& exporter,
                RunSettings settings, int64_t total_steps);

  // Saves if it is due, in the background where there is memory for that. Not for the last step.
  void after_step(DataPosition position, double step_seconds);

  // Returns once the present step is committed.
  void save_now(DataPosition position);

 private:
  RankState state() const;
  const RunRecord& record(DataPosition position);

  const Blueprint& blueprint_;
  Session& session_;
  RunRecord record_;  // Its step is the last that was saved.
  int64_t total_steps_;
  int64_t snapshot_bytes_;
  Stopwatch since_save_;
  CheckpointSaver saver_;
};

}  // namespace spillway

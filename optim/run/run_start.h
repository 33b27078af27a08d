#pragma once

#include <memory>

#include "optim/run/loader.h"
#include "optim/run/run_folder.h"
#include "optim/run/run_record.h"

namespace spillway {

// Where a run's state comes from: the newest of its checkpoints that verifies, or else --init-from, or else the model.
// A run that has checkpoints never starts afresh.
class RunStart {
 public:
  // Opens the checkpoint and compares settings, so that a refusal comes before memory is allocated.
  RunStart(const Blueprint& blueprint, const SourceModel::Weights& weights, const RunFolder& folder,
           RunSettings settings, int64_t sequences);

  int64_t total_steps() const { return total_steps_; }
  int64_t step() const { return step_; }  // It falls if `load` finds damage.

  // Tells different states apart, wherever their files lie.
  std::string origin() const;

  // Sets the session's tensors and progress, and says where the data goes on.
  LoopState load(Session& session);
  const std::filesystem::path& loaded() const { return loaded_; }  // The checkpoint that it took, if any.

  // The checkpoint that `load` will resume from, if any.
  const CheckpointReader* resumed() const { return checkpoint_.get(); }
  // Sets the weights that the run had before its first step.
  void load_first_model(Session& session);

  // Renames the damaged checkpoints that were passed over, so that they are neither tried again nor counted as kept.
  void set_damaged_aside() const;

 private:
  void open_newest();
  void accept_checkpoint();
  void check_settings();
  void pass_over(const DamagedCheckpoint& damage);

  const Blueprint& blueprint_;
  Loader loader_;
  CheckpointSeries series_;
  RunSettings settings_;
  int64_t sequences_;
  std::vector<int64_t> candidates_;  // The newest first; those before `tried_` are damaged.
  size_t tried_ = 0;
  std::unique_ptr<CheckpointReader> checkpoint_;
  std::filesystem::path loaded_;
  int64_t total_steps_ = 0;
  int64_t step_ = 0;
  LoopState loop_;
};

}  // namespace spillway

#pragma once

#include <functional>
#include <future>
#include <memory>
#include <optional>

#include "chunks/checkpoint/rank_state.h"
#include "chunks/checkpoint/series.h"
#include "runtime/base/stopwatch.h"
#include "runtime/host/host.h"
#include "runtime/io/replace.h"
#include "runtime/ranks/world.h"

namespace spillway {

struct SaverOptions {
  int64_t keep_last = 2;
  int64_t spare_bytes = 0;  // Host memory that a snapshot may take.

  // Writes further files, durably, into each checkpoint's folder. It may be called on another thread.
  std::function<void(const std::filesystem::path& folder)> add_files;
  Notify notify;
  World* world = nullptr;  // With several ranks. They all make the same calls, and share the folder.
};

// Adds checkpoints to a series, one at a time, and deletes old ones only after a new one is committed.
class CheckpointSaver {
 public:
  CheckpointSaver(CheckpointSeries series, SaverOptions options);

  // Returns once the checkpoint is committed. It goes through a bounded buffer.
  void save(const RankState& state, const RunRecord& record);

  // Returns once the state is copied, if the spare memory holds it, and otherwise does as `save`.
  void save_in_background(const RankState& state, const RunRecord& record);

  // Starts getting the memory for a background save that is due soon, which takes as long as filling it.
  void prepare(int64_t snapshot_bytes);

  // Both report a background save that has ended, and throw if it failed. The destructor waits without either.
  void poll();
  void wait();

  bool is_preparing() const;
  bool is_writing() const { return writing_.valid(); }  // Until `poll` or `wait` has seen the end.

 private:
  void stage(const RankState& state, const RunRecord& record);
  std::string write(const RankState& state);
  std::string commit(std::span<const std::string> parts);

  CheckpointSeries series_;
  SaverOptions options_;
  std::unique_ptr<World> lone_world_ = make_lone_world();
  World& world_;
  RunRecord record_;  // Of the save that is under way.
  Stopwatch clock_;
  std::optional<StagedFolder> staged_;  // On rank 0.
  std::filesystem::path staged_path_;
  int64_t bytes_ = 0;
  std::future<std::shared_ptr<HostPages>> memory_;
  std::future<std::string> writing_;  // Last, so that it ends before what it uses.
};

}  // namespace spillway

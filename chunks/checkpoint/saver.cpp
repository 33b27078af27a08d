#include "chunks/checkpoint/saver.h"

#include "chunks/checkpoint/snapshot.h"
#include "chunks/checkpoint/writer.h"
#include "runtime/stopwatch.h"
#include "runtime/units.h"

namespace spillway {

CheckpointSaver::CheckpointSaver(CheckpointSeries series, SaverOptions options)
    : series_(std::move(series)), options_(std::move(options)) {}

// Returns the line that reports it.
std::string CheckpointSaver::write(const RankState& state, const RunRecord& record) const {
  const Stopwatch clock;
  const std::filesystem::path path = series_.path_of(record.step);
  try {
    StagedFolder staged(path);
    if (options_.add_files) options_.add_files(staged.path());
    const std::string part = write_rank_files(staged.path(), 0, state);
    commit_checkpoint(staged, std::span(&part, 1), record);
  } catch (const std::exception& error) {
    fail("step {} was not saved, and earlier checkpoints stand: {}", record.step, error.what());
  }
  std::string line =
      fmt::format("Saved {} ({} in {}).", path.string(), format_bytes(state.bytes()), format_seconds(clock.seconds()));
  try {
    series_.keep_last(options_.keep_last, record.step);
  } catch (const std::exception& error) {
    line += fmt::format("\nwarning: an older checkpoint was not deleted: {}", error.what());
  }
  return line;
}

void CheckpointSaver::report(const std::string& line) const {
  if (options_.notify) options_.notify(line);
}

void CheckpointSaver::save(const RankState& state, const RunRecord& record) {
  wait();
  report(write(state, record));
}

void CheckpointSaver::prepare(int64_t snapshot_bytes) {
  if (memory_.valid() || writing_.valid() || snapshot_bytes == 0 || snapshot_bytes > options_.spare_bytes) return;
  memory_ = std::async(std::launch::async, [snapshot_bytes]() -> std::shared_ptr<HostPages> {
    // The budget was worked out at the start, and others may have taken memory since.
    if (snapshot_bytes > host_memory_limit().available) return nullptr;
    try {
      return std::make_shared<HostPages>(snapshot_bytes, Topology());
    } catch (const Error&) {
      return nullptr;
    }
  });
}

bool CheckpointSaver::is_preparing() const {
  return memory_.valid() && memory_.wait_for(std::chrono::seconds(0)) != std::future_status::ready;
}

void CheckpointSaver::save_in_background(const RankState& state, const RunRecord& record) {
  wait();
  prepare(snapshot_bytes(state));
  std::shared_ptr<HostPages> memory = memory_.valid() ? memory_.get() : nullptr;
  if (!memory) return save(state, record);
  writing_ = std::async(std::launch::async, [this, record, copy = take_snapshot(state, std::move(memory))]() mutable {
    const RankState snapshot = std::move(copy);  // So that its memory is freed here and at once.
    return write(snapshot, record);
  });
}

void CheckpointSaver::poll() {
  if (writing_.valid() && writing_.wait_for(std::chrono::seconds(0)) == std::future_status::ready) wait();
}

void CheckpointSaver::wait() {
  if (writing_.valid()) report(writing_.get());
}

}  // namespace spillway

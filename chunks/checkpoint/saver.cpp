#include "chunks/checkpoint/saver.h"

#include <numeric>

#include "chunks/checkpoint/snapshot.h"
#include "chunks/checkpoint/writer.h"
#include "runtime/base/stopwatch.h"
#include "runtime/base/units.h"
#include "runtime/ranks/together.h"

namespace spillway {

namespace {

template <class Body>
auto or_not_saved(int64_t step, const Body& body) {
  try {
    return body();
  } catch (const std::exception& error) {
    fail("step {} was not saved, and earlier checkpoints stand: {}", step, error.what());
  }
}

}  // namespace

CheckpointSaver::CheckpointSaver(CheckpointSeries series, SaverOptions options)
    : series_(std::move(series)),
      options_(std::move(options)),
      world_(options_.world != nullptr ? *options_.world : *lone_world_) {}

void CheckpointSaver::stage(const RankState& state, const RunRecord& record) {
  wait();
  record_ = record;
  clock_.lap();
  const std::vector<int64_t> bytes = all_gather_value(world_, state.bytes());
  bytes_ = std::reduce(bytes.begin(), bytes.end());
  on_first_rank(world_, [&] { or_not_saved(record.step, [&] { staged_.emplace(series_.path_of(record.step)); }); });
  staged_path_ = world_.all_gather(staged_ ? staged_->path().string() : "").front();
}

// Returns this rank's part of the manifest. A lone rank waits for nobody, so it commits at once and returns that
// report.
std::string CheckpointSaver::write(const RankState& state) {
  const std::string part = or_not_saved(record_.step, [&] {
    if (staged_ && options_.add_files) options_.add_files(staged_path_);
    return write_rank_files(staged_path_, world_.rank(), state);
  });
  return world_.size() == 1 ? commit(std::span(&part, 1)) : part;
}

// Returns the line that reports it.
std::string CheckpointSaver::commit(std::span<const std::string> parts) {
  or_not_saved(record_.step, [&] { commit_checkpoint(staged_.value(), parts, record_); });
  staged_.reset();
  std::string line = fmt::format("Saved {} ({} in {}).", series_.path_of(record_.step).string(), format_bytes(bytes_),
                                 format_seconds(clock_.seconds()));
  try {
    series_.keep_last(options_.keep_last, record_.step);
  } catch (const std::exception& error) {
    line += fmt::format("\nwarning: an older checkpoint was not deleted: {}", error.what());
  }
  return line;
}

void CheckpointSaver::save(const RankState& state, const RunRecord& record) {
  stage(state, record);
  writing_ = std::async(std::launch::deferred, [&] { return write(state); });
  wait();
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
  if (on_any_rank(world_, !memory)) return save(state, record);
  stage(state, record);
  writing_ = std::async(std::launch::async, [this, copy = take_snapshot(state, std::move(memory))]() mutable {
    const RankState snapshot = std::move(copy);  // So that its memory is freed here and at once.
    return write(snapshot);
  });
}

void CheckpointSaver::poll() {
  if (!writing_.valid()) return;
  if (!on_any_rank(world_, writing_.wait_for(std::chrono::seconds(0)) != std::future_status::ready)) wait();
}

void CheckpointSaver::wait() {
  if (!writing_.valid()) return;
  std::string text;
  try {
    fail_together(world_, [&] { text = writing_.get(); });
    if (world_.size() > 1) {
      const std::vector<std::string> parts = world_.gather(text);
      on_first_rank(world_, [&] { text = commit(parts); });
    }
  } catch (...) {
    staged_.reset();
    throw;
  }
  if (world_.rank() == 0 && options_.notify) options_.notify(text);
}

}  // namespace spillway

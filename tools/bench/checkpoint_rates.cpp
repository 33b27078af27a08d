#include "tools/bench/checkpoint_rates.h"

#include <algorithm>
#include <thread>

#include "chunks/checkpoint/reader.h"
#include "chunks/checkpoint/snapshot.h"
#include "optim/run/checkpointing.h"
#include "optim/run/plan_report.h"
#include "optim/run/prepared_run.h"
#include "runtime/base/random.h"
#include "runtime/base/table.h"
#include "runtime/base/units.h"
#include "runtime/io/replace.h"

namespace spillway {
namespace {

namespace fs = std::filesystem;

constexpr int64_t kDiskBlock = 4 * kMiB;
constexpr int kDiskThreads = 4;
constexpr int64_t kMostPlainBytes = 8 * kGiB;  // Enough to find the disk's rate.

struct Cost {
  double seconds = 0;
  int64_t added_bytes = 0;  // The most resident memory above that at the start.
};

template <class Body>
Cost cost_of(const Body& body) {
  const int64_t before = resident_bytes();
  std::atomic<int64_t> most = before;
  const std::jthread sampler([&](const std::stop_token& stop) {
    for (; !stop.stop_requested(); std::this_thread::sleep_for(std::chrono::milliseconds(20))) {
      most = std::max(most.load(), resident_bytes());
    }
  });
  const Stopwatch clock;
  body();
  return {clock.seconds(), std::max(most.load(), resident_bytes()) - before};
}

// Calls move(offset, block) for each block of a file, from several threads, with bytes that do not compress.
template <class Move>
void for_each_disk_block(int64_t bytes, const Move& move) {
  std::atomic<int64_t> next = 0;
  std::array<std::future<void>, kDiskThreads> threads;
  for (std::future<void>& thread : threads) {
    thread = std::async(std::launch::async, [&] {
      std::vector<uint32_t> words(kDiskBlock / sizeof(uint32_t));
      for (uint32_t i = 0; i < words.size(); ++i) words[i] = RandomKey{1}.with(0).bits(i);
      for (int64_t at = next.fetch_add(kDiskBlock); at < bytes; at = next.fetch_add(kDiskBlock)) {
        move(at, std::as_writable_bytes(std::span(words)).first(std::min(kDiskBlock, bytes - at)));
      }
    });
  }
  for (std::future<void>& thread : threads) thread.get();
}

// The seconds to write so many bytes durably, and to read them back from the disk.
std::pair<double, double> disk_seconds(const fs::path& path, int64_t bytes) {
  Stopwatch clock;
  File out = File::create(path);
  out.resize(bytes);
  for_each_disk_block(bytes, [&](int64_t at, std::span<std::byte> block) {
    out.write(at, block);
    out.start_sync(at, std::ssize(block));
  });
  out.sync();
  const double writing = clock.seconds();
  const File in = File::open(path);
  in.drop_cached_pages();
  clock.lap();
  for_each_disk_block(bytes, [&](int64_t at, std::span<std::byte> block) { in.read(at, block); });
  const double reading = clock.seconds();
  fs::remove(path);
  return {writing, reading};
}

class Bench {
 public:
  Bench(Blueprint& blueprint, const Dataset& data, Plan plan, const fs::path& folder)
      : blueprint_(blueprint),
        data_(data),
        series_(folder),
        spare_bytes_(spare_host_bytes(blueprint, plan)),
        session_(blueprint.make_session(std::move(plan), INT32_MAX)),
        saver_(series_, {.spare_bytes = spare_bytes_}) {
    session_->state().load(Field::kWeight, *blueprint.open_weights().source);
    for (int warm = 0; warm < 3; ++warm) usual_step_ = step();
  }

  std::string run() {
    const int64_t bytes = state().bytes();
    rows_ = {{"", "time", "rate", "of the disk's", "added memory"}};
    measure_rates(bytes);
    std::string note = fmt::format("The {} that the plan leaves of the host's budget hold no copy, so saves wait.\n",
                                   format_bytes(spare_bytes_));
    if (snapshot_bytes(state()) <= spare_bytes_) {
      measure_background();
      note.clear();
    }
    return fmt::format("A checkpoint of {}\n{}{}", format_bytes(bytes), format_table(rows_), note);
  }

 private:
  double step() {
    const Stopwatch clock;
    session_->step(data_.batch(0, 0, *blueprint_.options().batch));
    return clock.seconds();
  }

  RankState state() const {
    return rank_state(session_->state(), blueprint_.step().graph().parameters(), blueprint_.step().format(),
                      SavedContent::kAll);
  }

  void measure_rates(int64_t bytes) {
    const int64_t plain_bytes = std::min(bytes, kMostPlainBytes);
    const auto add = [&](const char* disk, double disk_time, const char* ours, const Cost& cost) {
      const double disk_rate = static_cast<double>(plain_bytes) / disk_time;
      const double rate = static_cast<double>(bytes) / cost.seconds;
      rows_.push_back({disk, format_seconds(disk_time), fmt::format("{:.2f} GB/s", disk_rate / 1e9)});
      rows_.push_back({ours, format_seconds(cost.seconds), fmt::format("{:.2f} GB/s", rate / 1e9),
                       fmt::format("{:.0f}%", 100 * rate / disk_rate), format_bytes(cost.added_bytes)});
    };
    const auto [writing, reading] = disk_seconds(series_.folder() / "plain", plain_bytes);
    add("The disk: plain writes", writing, "Save, through a buffer", cost_of([&] { saver_.save(state(), {}); }));
    for (const fs::directory_entry& file : fs::directory_iterator(series_.path_of(0))) {
      File::open(file).drop_cached_pages();
    }
    add("The disk: plain reads", reading, "Load, verified",
        cost_of([&] { load_checkpoint(CheckpointReader(series_.path_of(0)), session_->state()); }));
    fs::remove_all(series_.path_of(0));
  }

  // The stall includes the pending update, which a save must finish first.
  void measure_background() {
    const int64_t before = resident_bytes();
    saver_.prepare(snapshot_bytes(state()));
    step();
    while (saver_.is_preparing()) step();
    const Stopwatch clock;
    saver_.save_in_background(state(), {});
    rows_.push_back(
        {"Background save: stall", format_seconds(clock.seconds()), "", "", format_bytes(resident_bytes() - before)});
    std::vector<double> steps = {step()};
    for (saver_.poll(); saver_.is_writing(); saver_.poll()) steps.push_back(step());
    std::ranges::sort(steps);
    rows_.push_back({"  until it is committed", format_seconds(clock.seconds())});
    rows_.push_back({"  the median step meanwhile", format_seconds(steps[steps.size() / 2])});
    rows_.push_back({"  a step otherwise", format_seconds(usual_step_)});
    fs::remove_all(series_.path_of(0));
  }

  const Blueprint& blueprint_;
  const Dataset& data_;
  CheckpointSeries series_;
  int64_t spare_bytes_;
  std::unique_ptr<Session> session_;
  CheckpointSaver saver_;
  double usual_step_ = 0;
  std::vector<Cells> rows_;
};

}  // namespace

std::string measure_checkpoints(Settings options, const Notify& notify) {
  if (options.out.empty()) refuse("--out is needed: a folder on the disk to measure");
  options.from_scratch = options.random_data = true;
  const PreparedRun run(options, Blueprint::Purpose::kRun, notify);
  Blueprint& blueprint = *run.blueprint;
  Plan plan = blueprint.plan();
  notify(plan_summary(blueprint, plan));
  const StagedFolder scratch(options.out / "checkpoint-bench");  // Never committed, so it is removed.
  require_free_disk(
      scratch.path(),
      checkpoint_bytes(blueprint.step().graph().parameters(), blueprint.step().format(), SavedContent::kAll),
      "a checkpoint");
  return Bench(blueprint, run.data->training, std::move(plan), scratch.path()).run();
}

}  // namespace spillway

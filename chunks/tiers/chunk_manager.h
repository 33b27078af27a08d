#pragma once

#include <filesystem>
#include <memory>
#include <mutex>
#include <unordered_map>

#include "chunks/layout/layout.h"
#include "chunks/state/state_format.h"
#include "chunks/tiers/pinned_pool.h"
#include "runtime/schedule/schedule.h"

namespace spillway {

class SpillFile;

// What there is of a tensor. Frozen tensors have only a weight, and SGD has no moments.
enum class Field : uint8_t { kWeight, kFirstMoment, kSecondMoment, kGradient };

// A run of a box of one tensor, counted in the box.
struct HeldRun {
  const TensorInfo* tensor = nullptr;
  int parameter = 0;
  Tile tile;
  int64_t first = 0;
  int64_t count = 0;
};

// Owns the device arena, the pinned pool and the spill file, and reads and writes tensors by name wherever a schedule
// put their homes. It must not be used while that schedule runs.
class ChunkManager {
 public:
  // The first four must outlive it.
  ChunkManager(Backend& backend, std::span<const Parameter> parameters, const ChunkLayout& layout,
               const Schedule& schedule, const StateFormat& format, const Notify& notify,
               const std::filesystem::path& offload_dir = {});
  ~ChunkManager();

  // Pinned bytes beyond the schedule's, through which tensors pass to and from the device and the disk.
  static int64_t transfer_bytes(const ChunkLayout& layout);

  std::byte* base(Space space) const { return space == Space::kDevice ? arena_.get() : pool_.data(); }
  std::byte* home(BufferId buffer) const;          // Of one that is not on the disk.
  SpillFile* disk() const { return disk_.get(); }  // Null if the schedule has nothing there.
  const PinnedPool& pool() const { return pool_; }

  // Sets that field of every tensor that `wanted` accepts (all, if it is empty) from `source`, a piece at a time.
  // Weights set the master too.
  void load(Field field, const TensorSource& source, const std::function<bool(const std::string&)>& wanted = {});

  int64_t elements(const std::string& name) const { return find(name).count; }

  // Weights come at the master's precision. With several ranks it fills only the elements whose primary copy is here,
  // and says whether there were any. Safe to call from several threads.
  bool read(Field field, const std::string& name, int64_t first, std::span<float> out) const;

  // This rank's primary copies. Over all ranks they cover every tensor once.
  std::vector<HeldRun> held_runs() const;
  void read(Field field, const HeldRun& run, int64_t first_in_run, std::span<float> out) const;

 private:
  struct Part {
    int parameter = 0;
    int64_t count = 0;
    std::vector<HeldRun> runs;
  };

  class Window;

  const Part& find(const std::string& name) const;
  void require(Field field, const std::string& name) const;
  void read_local(Field field, int parameter, int64_t from, std::span<float> out) const;

  template <class Body>
  void for_each_window(Field field, int parameter, int64_t begin, int64_t end, const Body& body) const;

  std::span<const Parameter> parameters_;
  const ChunkLayout& layout_;
  const Schedule& schedule_;
  StateFormat format_;
  std::unordered_map<std::string, Part> parts_;
  std::unique_ptr<SpillFile> disk_;  // First, since a lack of room should be found before memory is pinned.
  MemoryHold arena_;
  PinnedPool pool_;
  std::unique_ptr<Stream> stream_;
  mutable std::mutex mutex_;
};

// One field of a chunk manager's tensors.
class FieldSource final : public TensorSource {
 public:
  FieldSource(const ChunkManager& chunks, Field field) : chunks_(chunks), field_(field) {}
  void read(const std::string& name, int64_t first, std::span<float> out) const override {
    chunks_.read(field_, name, first, out);
  }

 private:
  const ChunkManager& chunks_;
  Field field_;
};

}  // namespace spillway

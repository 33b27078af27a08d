#include "chunks/tiers/chunk_manager.h"

#include <algorithm>
#include <array>

#include "chunks/state/state_codec.h"
#include "runtime/base/quantise.h"
#include "runtime/host/parallel.h"
#include "runtime/io/spill_file.h"

namespace spillway {
namespace {

constexpr int64_t kElementsATask = 32768;
constexpr int64_t kMostBytesAnElement = 6;  // An fp16 weight with its master.
constexpr int64_t kCodesAnElement = 4;      // So many fit the room of one, and take no longer to load.

int64_t window_elements(const ChunkLayout& layout) {
  int64_t largest = 0;
  for (const Chunk& chunk : layout.chunks) largest = std::max(largest, chunk.elements);
  return std::min(largest, int64_t{1} << 22);
}

}  // namespace

// One field of a run of a parameter, within one slice, in host memory: at its home, or in the transfer area.
class ChunkManager::Window {
 public:
  // `offset` is in the shard, and starts a block.
  Window(const ChunkManager& manager, Field field, int chunk, int slice, int64_t offset, int64_t count)
      : manager_(manager),
        field_(field),
        format_(manager.format_),
        free_(manager.pool_.data() + round_up(manager.schedule_.bytes_in(Space::kHost), kAlignment)) {
    const ChunkLayout& layout = manager.layout_;
    if (field == Field::kGradient) {
      add(layout.gradients(chunk), offset * size_of(format_.gradients), count * size_of(format_.gradients));
      return;
    }
    if (field == Field::kWeight) {
      encoding_ = layout.chunks[chunk].encoding;
      format_.weights = encoding_.type;
      add(layout.weights(chunk), encoding_.bytes(offset), encoding_.bytes(count));
    }
    if (slice < 0) {
      format_.master_weights = false;
      return;
    }
    const StatePlanes planes(format_, layout.slices[slice].elements);
    const int64_t within = offset - layout.slices[slice].offset;
    if (field == Field::kWeight) {
      add(layout.state(slice), planes.extra + within * format_.extra_size(), count * format_.extra_size());
      return;
    }
    const int moment = field == Field::kFirstMoment ? 0 : 1;
    add(layout.state(slice), planes.moments[moment] + within * format_.moment_size(), count * format_.moment_size());
    add(layout.state(slice), planes.tops[moment] + StatePlanes::top_bytes(format_, within),
        StatePlanes::top_bytes(format_, round_up(count, kBlockElements)));
  }

  // To the host, or else back home.
  void transfer(Space to) const {
    for (const Plane& plane : planes_) {
      const bool up = to != Space::kHost;
      if (plane.on_disk != kNoAddress) {
        const std::span bytes(plane.host, plane.bytes);
        up ? manager_.disk_->write(plane.on_disk, bytes) : manager_.disk_->read(plane.on_disk, bytes);
      }
      if (plane.device == nullptr) continue;
      manager_.stream_->copy(up ? plane.device : plane.host, up ? plane.host : plane.device, plane.bytes);
    }
    if (planes_[0].device != nullptr || planes_[1].device != nullptr) manager_.stream_->synchronize();
  }

  // `first` starts a block.
  void decode(int64_t first, std::span<float> out) const {
    const int64_t count = std::ssize(out);
    if (field_ == Field::kGradient) {
      convert(planes_[0].host + first * size_of(format_.gradients), format_.gradients, out.data(), DType::kFp32, count);
    } else if (!encoding_.is_plain()) {
      dequantise(encoding_, planes_[0].host, first, out);
    } else if (field_ == Field::kWeight) {
      with_master(format_.master(), [&]<class Codec>(Codec) {
        for (int64_t i = 0; i < count; ++i) {
          out[i] = Codec::load(plane<typename Codec::Weight>(0), plane<typename Codec::Extra>(1), first + i);
        }
      });
    } else {
      const auto load = field_ == Field::kFirstMoment ? load_moments<0> : load_moments<1>;
      for (int64_t i = 0; i < count; i += kBlockElements) {
        load(format_.moments, moments(), first + i, static_cast<int>(std::min(kBlockElements, count - i)), &out[i]);
      }
    }
  }

  CodeRun codes(int64_t first, int64_t count) const { return {encoding_.codes, planes_[0].host, first, count}; }

  // Rounds to nearest where the format is narrower than the values.
  void encode(int64_t first, std::span<const float> in) const {
    const int64_t count = std::ssize(in);
    if (field_ == Field::kWeight && format_.extra_size() == 0) {
      convert(in.data(), DType::kFp32, planes_[0].host + first * size_of(format_.weights), format_.weights, count);
    } else if (field_ == Field::kWeight) {
      with_master(format_.master(), [&]<class Codec>(Codec) {
        auto* __restrict weights = plane<typename Codec::Weight>(0) + first;
        auto* __restrict extras = plane<typename Codec::Extra>(1) + first;
        for (int64_t i = 0; i < count; ++i) Codec::store(in[i], 0, weights, extras, i);
      });
    } else {
      const auto store = field_ == Field::kFirstMoment ? store_moments<0> : store_moments<1>;
      for (int64_t i = 0; i < count; i += kBlockElements) {
        store(format_.moments, moments(), first + i, static_cast<int>(std::min(kBlockElements, count - i)), &in[i]);
      }
    }
  }

 private:
  struct Plane {
    std::byte* host = nullptr;
    std::byte* device = nullptr;
    int64_t bytes = 0;
    int64_t on_disk = kNoAddress;
  };

  void add(BufferId buffer, int64_t offset, int64_t bytes) {
    if (bytes == 0) return;
    const Space home = manager_.schedule_.program.buffers[buffer].home;
    if (home == Space::kHost) {
      planes_[used_++] = {manager_.home(buffer) + offset};
      return;
    }
    planes_[used_++] = home == Space::kDisk ? Plane{free_, nullptr, bytes, manager_.schedule_.homes[buffer] + offset}
                                            : Plane{free_, manager_.home(buffer) + offset, bytes};
    free_ += round_up(bytes, kAlignment);
  }

  template <class T>
  T* plane(int index) const {
    return reinterpret_cast<T*>(planes_[index].host);
  }

  MomentPlane moments() const { return {planes_[0].host, plane<uint16_t>(1)}; }

  const ChunkManager& manager_;
  Field field_;
  StateFormat format_;
  Encoding encoding_;
  std::byte* free_;
  std::array<Plane, 2> planes_;
  int used_ = 0;
};

ChunkManager::ChunkManager(Backend& backend, std::span<const Parameter> parameters, const ChunkLayout& layout,
                           const Schedule& schedule, const StateFormat& format, const Notify& notify,
                           const std::filesystem::path& offload_dir)
    : parameters_(parameters),
      layout_(layout),
      schedule_(schedule),
      format_(format),
      disk_(schedule.bytes_in(Space::kDisk) > 0
                ? std::make_unique<SpillFile>(offload_dir, schedule.bytes_in(Space::kDisk))
                : nullptr),
      arena_(backend.allocate(schedule.bytes_in(Space::kDevice))),
      pool_(backend, round_up(schedule.bytes_in(Space::kHost), kAlignment) + transfer_bytes(layout), notify),
      stream_(pool_.make_copy_stream()) {
  if (disk_ && !disk_->is_direct() && notify) {
    notify(
        fmt::format("warning: the file system at {} has no direct I/O. The offloaded state passes through the page "
                    "cache, which is slower",
                    offload_dir.string()));
  }
  for (int index = 0; index < std::ssize(parameters); ++index) {
    const Parameter& parameter = parameters[index];
    for (const TensorInfo& part : parameter.parts) parts_[part.name] = {index, element_count(part.shape), {}};
    const ParameterPlace& place = layout.places[index];
    for (const Tile& tile : parameter.tiles) {
      const int64_t first = tile.before_in_parameter(place.begin);
      const int64_t count = tile.before_in_parameter(place.end) - first;
      const TensorInfo& tensor = parameter.parts[tile.part];
      if (place.primary && count > 0) parts_[tensor.name].runs.push_back({&tensor, index, tile, first, count});
    }
  }
}

ChunkManager::~ChunkManager() = default;

int64_t ChunkManager::transfer_bytes(const ChunkLayout& layout) {
  return window_elements(layout) * kMostBytesAnElement + 2 * kAlignment;
}

std::byte* ChunkManager::home(BufferId buffer) const {
  return base(schedule_.program.buffers[buffer].home) + schedule_.homes[buffer];
}

// Calls body(window, first, count) for windows that cover [begin, end) of the parameter. `begin` starts a block.
template <class Body>
void ChunkManager::for_each_window(Field field, int parameter, int64_t begin, int64_t end, const Body& body) const {
  const int index = layout_.places[parameter].chunk;
  const Chunk& chunk = layout_.chunks[index];
  const int64_t start = layout_.places[parameter].offset - chunk.shard_start;
  const int64_t longest = window_elements(layout_) * (chunk.encoding.is_plain() ? 1 : kCodesAnElement);
  int slice = chunk.trainable ? chunk.first_slice : -1;
  while (begin < end) {
    int64_t count = std::min(end - begin, longest);
    if (chunk.trainable) {
      const auto left = [&] { return layout_.slices[slice].offset + layout_.slices[slice].elements - start - begin; };
      while (left() <= 0) ++slice;
      count = std::min(count, left());
    }
    body(Window(*this, field, index, slice, start + begin, count), begin, count);
    begin += count;
  }
}

void ChunkManager::load(Field field, const TensorSource& source,
                        const std::function<bool(const std::string&)>& wanted) {
  if (field == Field::kGradient) fail("gradients cannot be loaded");
  if (field != Field::kWeight && format_.moments == Moments::kNone) return;
  const std::lock_guard lock(mutex_);
  for (int index = 0; index < std::ssize(parameters_); ++index) {
    const Parameter& parameter = parameters_[index];
    const ParameterPlace& place = layout_.places[index];
    std::vector<Tile> tiles = parameter.tiles;
    const bool keeps_some =
        std::erase_if(tiles, [&](const Tile& tile) { return wanted && !wanted(parameter.parts[tile.part].name); }) > 0;
    if (place.chunk < 0 || tiles.empty() || (field != Field::kWeight && !parameter.trainable)) continue;
    for_each_window(field, index, place.begin, place.end, [&](const Window& window, int64_t first, int64_t count) {
      if (keeps_some) window.transfer(Space::kHost);
      std::vector<Tile> inside;  // A layer's experts are hundreds, and a window meets few.
      std::ranges::copy_if(tiles, std::back_inserter(inside), [&](const Tile& tile) {
        return tile.before_in_parameter(first) < tile.before_in_parameter(first + count);
      });
      const bool plain = parameter.encoding.is_plain();
      parallel_blocks(count, kElementsATask * (plain ? 1 : kCodesAnElement), [&](int64_t begin, int64_t end) {
        std::array<float, kElementsATask> storage;
        const std::span values(storage.data(), plain ? end - begin : 0);
        if (keeps_some && plain) window.decode(begin, values);
        for (const Tile& tile : inside) {
          tile.for_each_run(tile.before_in_parameter(first + begin), tile.before_in_parameter(first + end),
                            [&](int64_t at, int64_t length) {
                              const std::string& name = parameter.parts[tile.part].name;
                              const int64_t to = tile.in_parameter(at) - first;
                              if (!plain) return source.read_codes(name, tile.in_tensor(at), window.codes(to, length));
                              source.read(name, tile.in_tensor(at), values.subspan(to - begin, length));
                            });
        }
        if (plain) window.encode(begin, values);
      });
      window.transfer(Space::kDevice);
    });
  }
}

const ChunkManager::Part& ChunkManager::find(const std::string& name) const {
  const auto found = parts_.find(name);
  if (found == parts_.end()) refuse("the model has no tensor {}", name);
  return found->second;
}

void ChunkManager::require(Field field, const std::string& name) const {
  if (field == Field::kWeight) return;
  if (!parameters_[find(name).parameter].trainable) refuse("{} is frozen, and has only a weight", name);
  if (field != Field::kGradient && format_.moments == Moments::kNone) refuse("this optimizer keeps no moments");
}

std::vector<HeldRun> ChunkManager::held_runs() const {
  std::vector<HeldRun> all;
  for (const Parameter& parameter : parameters_) {
    for (const TensorInfo& part : parameter.parts) std::ranges::copy(find(part.name).runs, std::back_inserter(all));
  }
  return all;
}

bool ChunkManager::read(Field field, const std::string& name, int64_t first, std::span<float> out) const {
  const Part& part = find(name);
  if (first < 0 || first + std::ssize(out) > part.count) {
    refuse("{} has {} elements, so {} cannot be read from element {}", name, part.count, out.size(), first);
  }
  require(field, name);
  bool any = false;
  for (const HeldRun& run : part.runs) {
    const Tile& tile = run.tile;
    const int64_t begin = std::max(run.first, tile.before_in_tensor(first));
    const int64_t end = std::min(run.first + run.count, tile.before_in_tensor(first + std::ssize(out)));
    if (begin >= end) continue;
    any = true;
    if (tile.cols == tile.tensor_cols) {
      read(field, run, begin - run.first, out.subspan(tile.in_tensor(begin) - first, end - begin));
      continue;
    }
    std::vector<float> values(end - begin);
    read(field, run, begin - run.first, values);
    tile.for_each_run(begin, end, [&](int64_t at, int64_t count) {
      std::copy_n(&values[at - begin], count, &out[tile.in_tensor(at) - first]);
    });
  }
  return any;
}

void ChunkManager::read(Field field, const HeldRun& run, int64_t first_in_run, std::span<float> out) const {
  require(field, run.tensor->name);
  const Tile& tile = run.tile;
  const int64_t begin = run.first + first_in_run;
  const int64_t start = tile.in_parameter(begin);
  if (tile.cols == tile.stride || out.empty()) return read_local(field, run.parameter, start, out);
  std::vector<float> rows(tile.in_parameter(begin + std::ssize(out) - 1) + 1 - start);
  read_local(field, run.parameter, start, rows);
  tile.for_each_run(begin, begin + std::ssize(out), [&](int64_t at, int64_t count) {
    std::copy_n(&rows[tile.in_parameter(at) - start], count, &out[at - begin]);
  });
}

void ChunkManager::read_local(Field field, int parameter, int64_t from, std::span<float> out) const {
  const int64_t to = from + std::ssize(out);
  const std::lock_guard lock(mutex_);
  const int64_t block = layout_.chunks[layout_.places[parameter].chunk].alignment();
  for_each_window(field, parameter, from / block * block, to, [&](const Window& window, int64_t start, int64_t count) {
    window.transfer(Space::kHost);
    parallel_blocks(count, kElementsATask, [&](int64_t begin, int64_t end) {
      if (start + begin >= from) return window.decode(begin, out.subspan(start + begin - from, end - begin));
      std::array<float, kElementsATask> values;
      window.decode(begin, std::span(values.data(), end - begin));
      std::copy(values.data() + (from - start - begin), values.data() + (end - begin), out.begin());
    });
  });
}

}  // namespace spillway

#include "chunks/layout/layout.h"

#include <algorithm>
#include <map>

#include "chunks/state/state_format.h"
#include "runtime/base/error.h"

namespace spillway {
namespace {

// Long enough to fill the link and the cores, and few enough that planning stays quick.
int64_t longest_slice(const ChunkLayout& layout) {
  int64_t total = 0;
  for (const Chunk& chunk : layout.chunks) total += chunk.trainable ? chunk.elements : 0;
  return round_up(std::clamp(layout.chunk_size, total / 2048, std::max(int64_t{1} << 24, total / 512)), kBlockElements);
}

// Takes this rank's shard of a chunk that so far is whole.
void cut_shard(ChunkLayout& layout, std::span<const Parameter> parameters, Chunk& chunk, const Sharing& sharing) {
  const Mesh& mesh = sharing.mesh;
  const int replica = mesh.coordinate(chunk.replicas);
  chunk.shards = sharing.sharded ? mesh.size(chunk.replicas) : 1;
  chunk.elements = round_up(ceil_div<int64_t>(chunk.elements, chunk.shards), chunk.alignment());
  chunk.shard_start = sharing.sharded ? replica * chunk.elements : 0;
  for (const int index : chunk.parameters) {
    const Parameter& parameter = parameters[index];
    ParameterPlace& place = layout.places[index];
    place.begin = std::clamp<int64_t>(chunk.shard_start - place.offset, 0, parameter.elements());
    place.end = std::clamp<int64_t>(chunk.shard_start + chunk.elements - place.offset, 0, parameter.elements());
    const bool differs_by_tensor_rank = parameter.sharding == Sharding::kRows ||
                                        parameter.sharding == Sharding::kColumns ||
                                        parameter.replicas == Group::kExpertData;
    place.primary = (sharing.sharded || replica == 0) &&
                    (differs_by_tensor_rank || mesh.coordinate(Group::kTensor) == 0) &&
                    (!chunk.tied || mesh.coordinate(Group::kPipeline) == 0);
  }
}

void cut_slices(ChunkLayout& layout, std::span<const Parameter> parameters, int index, int64_t longest) {
  Chunk& chunk = layout.chunks[index];
  chunk.first_slice = static_cast<int>(layout.slices.size());
  const int64_t length = round_up(ceil_div(chunk.elements, ceil_div(chunk.elements, longest)), kBlockElements);
  for (int64_t offset = 0; chunk.trainable && offset < chunk.elements; offset += length) {
    Slice slice{index, offset, std::min(length, chunk.elements - offset), {}};
    for (const int parameter : chunk.parameters) {
      const int64_t start = layout.places[parameter].offset - chunk.shard_start;
      const int64_t begin = std::max(start, offset);
      const int64_t end = std::min(start + parameters[parameter].elements(), offset + slice.elements);
      if (begin < end) slice.segments.push_back({parameter, begin - start, end - begin, begin - offset});
    }
    layout.slices.push_back(std::move(slice));
  }
  chunk.end_slice = static_cast<int>(layout.slices.size());
}

}  // namespace

int64_t Chunk::alignment() const { return std::max<int64_t>(kBlockElements, encoding.block()); }

ChunkLayout::ChunkLayout(std::span<const Parameter> parameters, int64_t chunk_size, const Sharing& sharing)
    : chunk_size(chunk_size), places(parameters.size()) {
  if (chunk_size < 1) refuse("the chunk size must be at least 1, not {}", chunk_size);
  struct Open {
    int chunk = 0;
    int64_t room = 0;
  };
  std::map<std::tuple<bool, Group, Encoding>, Open> open_chunks;
  for (int index = 0; index < std::ssize(parameters); ++index) {
    if (!sharing.holds.empty() && !sharing.holds[index]) continue;
    const Parameter& parameter = parameters[index];
    // A tied parameter has a chunk to itself, so that both of its stages cut it alike and keep the same bits.
    const bool tied = !sharing.tied.empty() && sharing.tied[index];
    Open own;
    Open& open = tied ? own : open_chunks[{parameter.trainable, parameter.replicas, parameter.encoding}];
    if (parameter.reserved_elements() > open.room) {
      open = {static_cast<int>(chunks.size()), chunk_size};
      chunks.push_back({.name = parameter.parts.front().name,
                        .trainable = parameter.trainable,
                        .replicas = parameter.replicas,
                        .tied = tied,
                        .encoding = parameter.encoding});
    }
    Chunk& chunk = chunks[open.chunk];
    chunk.parameters.push_back(index);
    places[index] = {open.chunk, chunk.elements};
    chunk.elements += round_up(parameter.reserved_elements(), chunk.alignment());
    open.room -= parameter.reserved_elements();
  }
  for (Chunk& chunk : chunks) {
    if (chunk.parameters.size() > 1) chunk.name += fmt::format(" and {} more", chunk.parameters.size() - 1);
    cut_shard(*this, parameters, chunk, sharing);
  }
  const int64_t longest = longest_slice(*this);
  for (int index = 0; index < std::ssize(chunks); ++index) cut_slices(*this, parameters, index, longest);
}

}  // namespace spillway

#include "chunks/layout.h"

#include <algorithm>
#include <array>

#include "chunks/state_format.h"
#include "runtime/error.h"

namespace spillway {
namespace {

// Long enough to fill the link and the cores, and few enough that planning stays quick.
int64_t longest_slice(const ChunkLayout& layout) {
  int64_t total = 0;
  for (const Chunk& chunk : layout.chunks) total += chunk.trainable ? chunk.elements : 0;
  return round_up(std::min(layout.chunk_size, std::max(int64_t{1} << 24, total / 512)), kBlockElements);
}

void cut_slices(ChunkLayout& layout, std::span<const Parameter> parameters, int index, int64_t longest) {
  Chunk& chunk = layout.chunks[index];
  chunk.first_slice = static_cast<int>(layout.slices.size());
  const int64_t length = round_up(ceil_div(chunk.elements, ceil_div(chunk.elements, longest)), kBlockElements);
  for (int64_t offset = 0; chunk.trainable && offset < chunk.elements; offset += length) {
    Slice slice{index, offset, std::min(length, chunk.elements - offset), {}};
    for (const int parameter : chunk.parameters) {
      const int64_t start = layout.places[parameter].offset;
      const int64_t begin = std::max(start, offset);
      const int64_t end = std::min(start + parameters[parameter].elements(), offset + slice.elements);
      if (begin < end) slice.segments.push_back({parameter, begin - start, end - begin, begin - offset});
    }
    layout.slices.push_back(std::move(slice));
  }
  chunk.end_slice = static_cast<int>(layout.slices.size());
}

}  // namespace

ChunkLayout::ChunkLayout(std::span<const Parameter> parameters, int64_t chunk_size) : chunk_size(chunk_size) {
  if (chunk_size < 1) refuse("the chunk size must be at least 1, not {}", chunk_size);
  struct Open {
    int chunk = 0;
    int64_t room = 0;
  };
  std::array<Open, 2> open_chunks;  // One frozen and one trainable.
  for (const Parameter& parameter : parameters) {
    Open& open = open_chunks[parameter.trainable ? 1 : 0];
    if (parameter.elements() > open.room) {
      open = {static_cast<int>(chunks.size()), chunk_size};
      chunks.push_back({.name = parameter.parts.front().name, .trainable = parameter.trainable});
    }
    Chunk& chunk = chunks[open.chunk];
    chunk.parameters.push_back(static_cast<int>(places.size()));
    places.push_back({open.chunk, chunk.elements});
    chunk.elements += round_up(parameter.elements(), kBlockElements);
    open.room -= parameter.elements();
  }
  const int64_t longest = longest_slice(*this);
  for (int index = 0; index < std::ssize(chunks); ++index) {
    Chunk& chunk = chunks[index];
    if (chunk.parameters.size() > 1) chunk.name += fmt::format(" and {} more", chunk.parameters.size() - 1);
    cut_slices(*this, parameters, index, longest);
  }
}

}  // namespace spillway

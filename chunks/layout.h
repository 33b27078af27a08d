#pragma once

#include <span>
#include <string>
#include <vector>

#include "runtime/graph.h"
#include "runtime/program.h"

namespace spillway {

// A flat run of parameters, all frozen or all trainable. Its weights have one home, and its gradients have one.
struct Chunk {
  std::string name;
  std::vector<int> parameters;
  int64_t elements = 0;  // With the padding that starts each parameter at a block.
  bool trainable = true;
  int first_slice = 0;
  int end_slice = 0;
};

// The part of one parameter that lies in one slice.
struct Segment {
  int parameter = 0;
  int64_t first = 0;  // In the parameter.
  int64_t count = 0;
  int64_t offset = 0;  // In the slice.
};

// A run of a trainable chunk with its own optimizer state, home and update. Slices are small whatever the tensors'
// sizes, so that a large embedding spoils neither the offload fraction, nor the overlap, nor the least budget.
struct Slice {
  int chunk = 0;
  int64_t offset = 0;
  int64_t elements = 0;
  std::vector<Segment> segments;
};

struct ParameterPlace {
  int chunk = 0;
  int64_t offset = 0;
};

// Parameters packed into chunks in the order they were declared. A larger one than `chunk_size` has a chunk to itself.
struct ChunkLayout {
  ChunkLayout(std::span<const Parameter> parameters, int64_t chunk_size);

  // Every program over this layout starts with these buffers.
  BufferId weights(int chunk) const { return chunk; }  // NOLINT(readability-convert-member-functions-to-static)
  BufferId gradients(int chunk) const { return static_cast<BufferId>(chunks.size()) + chunk; }
  BufferId state(int slice) const { return static_cast<BufferId>(2 * chunks.size()) + slice; }

  int64_t chunk_size;
  std::vector<Chunk> chunks;
  std::vector<Slice> slices;
  std::vector<ParameterPlace> places;
};

}  // namespace spillway

#pragma once

#include <span>
#include <string>
#include <vector>

#include "runtime/graph/graph.h"
#include "runtime/schedule/program.h"

namespace spillway {

// A flat run of parameters, all frozen or all trainable, and of one encoding. Its weights have one home, and its
// gradients have one.
struct Chunk {
  std::string name;
  std::vector<int> parameters;
  int64_t elements = 0;  // Of this rank's shard, with the padding that starts each parameter and each shard at a block.
  bool trainable = true;
  int first_slice = 0;
  int end_slice = 0;
  Group replicas = Group::kData;
  int shards = 1;
  int64_t shard_start = 0;  // In the whole chunk.
  bool tied = false;        // The stage at the pipeline's other end has the same chunk.
  Encoding encoding;

  int64_t whole_elements() const { return shards * elements; }
  int64_t weight_bytes() const { return encoding.bytes(elements); }
  int64_t alignment() const;  // Parameters and shards start at multiples of this many elements.
};

// The part of one parameter that lies in one slice.
struct Segment {
  int parameter = 0;
  int64_t first = 0;  // In the parameter.
  int64_t count = 0;
  int64_t offset = 0;  // In the slice.
};

// A run of a trainable shard with its own optimizer state, home and update. Slices are small whatever the tensors'
// sizes, so that a large embedding spoils neither the offload fraction, nor the overlap, nor the least budget.
struct Slice {
  int chunk = 0;
  int64_t offset = 0;
  int64_t elements = 0;
  std::vector<Segment> segments;
};

struct ParameterPlace {
  int chunk = -1;      // None, if another pipeline stage has the parameter.
  int64_t offset = 0;  // In the whole chunk.
  int64_t begin = 0;   // The parameter's elements that lie in this rank's shard.
  int64_t end = 0;
  bool primary = false;  // Of the ranks with equal copies of those, this one counts them in norms and checkpoints.
};

// How the ranks share the parameters.
struct Sharing {
  Mesh mesh;
  bool sharded = false;     // Each chunk is cut into a shard for each of its replicas.
  std::vector<bool> holds;  // As in Stage. Empty is all.
  std::vector<bool> tied;
};

// Parameters packed into chunks in the order they were declared. A larger one than `chunk_size` has a chunk to itself.
struct ChunkLayout {
  ChunkLayout(std::span<const Parameter> parameters, int64_t chunk_size, const Sharing& sharing = {});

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

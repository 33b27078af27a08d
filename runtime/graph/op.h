#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>

#include "runtime/kernels/kernels.h"
#include "runtime/kernels/workspace.h"
#include "runtime/ranks/communicator.h"
#include "runtime/ranks/mesh.h"

namespace spillway {

class Backward;
struct Node;

// What the data's rows are like on average. It decides prices, and never room.
struct RowMix {
  double target_share = 1;  // Of the tokens.
  int64_t typical_row = 0;  // The length of the row that a token lies in. 0 is the longest.
};

// The most that a micro-batch can hold. Plans are made for this, so they are upper bounds.
struct Extent {
  int64_t tokens = 0;
  int64_t longest_row = 0;
  RowMix mix;

  int64_t typical_row() const {
    return mix.typical_row > 0 && mix.typical_row < longest_row ? mix.typical_row : longest_row;
  }
};

// Work by the unit that does it. The cost model turns it into time.
struct Cost {
  double product_flops = 0;
  double attention_flops = 0;
  double bytes = 0;               // Moved by memory-bound kernels.
  double coded_elements = 0;      // Of compact optimizer state, whose coding bounds a CPU before its memory does.
  double sent_bytes = 0;          // To other ranks,
  int reach = 0;                  // which lie within a run of this many.
  double attention_slowdown = 1;  // Of the chosen kernels, against those that the machine's rate stands for.
  double more_launches = 0;       // Where there are so many that they count.
  bool in_fp8 = false;            // The products are.
};

// What changes from one run of a schedule to the next.
struct MicroBatch {
  Extent extent;
  int64_t tokens = 0;
  std::span<const int32_t> row_starts;  // With the end of the last row.
  float gradient_scale = 1;             // Of the summed loss.
  RandomKey key;                        // Of this seed, step and micro-batch.
  float token_scale = 0;                // Like gradient_scale, for a loss that is a mean over tokens.
  bool training = false;                // Evaluation has no dropout.
  RandomKey dropout_key;                // Of this seed and step.
  int64_t first_token = 0;              // Among the step's, so that no way of cutting the step changes its dropout.
  int64_t filler_tokens = 0;            // The last tokens, a row each, which count for nothing.
  int64_t targets = 0;                  // The tokens that have a label.
};

// An operand with its address.
struct Argument {
  Matrix matrix;
  bool updated = false;  // Read as well as written.
  uint32_t salt = 0;     // Tells the random numbers of one gradient write from those of the others.
  bool written = false;
};

using Communicators = std::array<Communicator*, kGroups>;  // Null for a group of one.

// One call of an op: its inputs, then its outputs.
struct Launch {
  Kernels& kernels;
  void* cuda_stream;  // Null where the task runs on the CPU.
  const MicroBatch& batch;
  std::span<const Argument> arguments;
  std::span<std::byte> workspace;
  Communicators communicators{};

  Communicator& group(Group group) const { return *communicators[static_cast<int>(group)]; }

  Matrix operator[](size_t index) const { return arguments[index].matrix; }

  template <class T>
  T* data(size_t index) const {
    return reinterpret_cast<T*>(arguments[index].matrix.data);
  }

  GradientSink sink(size_t index) const {
    return {arguments[index].matrix, arguments[index].updated, batch.key.with(arguments[index].salt)};
  }
};

// What an op may ask about the place of its task in the step.
struct TaskShape {
  Extent extent;
  bool accumulates = false;   // It adds to a weight gradient that an earlier task began.
  int64_t operand_bytes = 0;  // Read plus written.
};

struct Communication {
  Group group = Group::kData;
  bool overlaps = false;  // It runs on the collective stream.
  int peer = -1;          // If it talks to one member and not to all.
  bool sums = false;      // It is an all-reduce or a reduce-scatter, and launches no other kernel.
};

// One coarse operation, with its cost, its workspace and its derivative.
class Op {
 public:
  virtual ~Op() = default;
  virtual std::string_view name() const = 0;
  virtual void run(const Launch& launch) const = 0;
  virtual Cost cost(const TaskShape& task) const { return {.bytes = static_cast<double>(task.operand_bytes)}; }
  virtual int64_t workspace_bytes(const TaskShape& /*task*/) const { return 0; }
  virtual std::optional<Communication> communication() const { return std::nullopt; }
  // Whether it treats each token apart, wherever that stands, so that it may run on a slice of the tokens at a time.
  virtual bool tokenwise() const { return false; }
  // Whether it takes a null operand for any result that no task reads, and then saves the writing.
  virtual bool skips_results() const { return false; }
  // If the op had to take kernels that are much slower than usual: which, and why.
  virtual std::string slow_path() const { return {}; }

  // Adds the nodes that carry the gradient of the node's first output to its inputs.
  virtual void backward(Backward& backward, const Node& node) const;
};

}  // namespace spillway

#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "runtime/base/encoding.h"
#include "runtime/base/tensor_source.h"
#include "runtime/base/tile.h"
#include "runtime/graph/op.h"
#include "runtime/kernels/abilities.h"
#include "runtime/ranks/mesh.h"

namespace spillway {

using ValueId = int32_t;
constexpr ValueId kNoValue = -1;

// The arrays that describe a micro-batch, all int32 but the float weights of the tokens' losses. Labels are already
// shifted, kOrder lists the tokens sorted by id, and kTargets those that have a label.
enum class Input : uint8_t { kIds, kPositions, kLabels, kOrder, kRowStarts, kWeights, kTargets };
constexpr int kInputs = 7;

// Whether its element i is about token i.
constexpr bool describes_tokens(Input input) {
  return input != Input::kOrder && input != Input::kRowStarts && input != Input::kTargets;
}

// How a tensor starts in a model that is trained from scratch.
struct Initializer {
  float mean = 0;
  float deviation = 0;
  int64_t zero_row = -1;
};

// This rank's share of one matrix of weights. It may be several of the user's tensors, one below the other, so that
// they share a product.
struct Parameter {
  std::vector<TensorInfo> parts;  // With their whole shapes.
  int64_t rows = 0;
  int64_t cols = 0;
  Initializer initializer;
  Sharding sharding = Sharding::kReplicated;
  bool trainable = true;
  std::vector<Tile> tiles;
  Group replicas = Group::kData;  // The ranks that hold the same share and see other data.
  int64_t spare_elements = 0;     // Room for those that other ranks have more, so that all plan alike.
  Encoding encoding;

  int64_t elements() const { return rows * cols; }
  int64_t reserved_elements() const { return elements() + spare_elements; }
  bool decays() const { return parts.front().shape.size() > 1 && !parts.front().name.ends_with("bias"); }
};

// How a tensor is cut over the ranks.
struct Split {
  Split(Sharding sharding = Sharding::kReplicated, int segments = 1,
        int parts_an_expert = 0)  // NOLINT(google-explicit-constructor)
      : sharding(sharding), segments(segments), parts_an_expert(parts_an_expert) {}

  Sharding sharding;
  int segments;         // Equal runs of columns that are each cut alike, as in a fused QKV.
  int parts_an_expert;  // If not 0, the parts are experts' tensors, and each rank of the expert group takes whole
                        // experts.
  // For each part, the lengths of runs of its rows that are each cut alike, as in a fused QKV. None is one run.
  std::vector<std::vector<int64_t>> row_segments;
  bool decoded = false;  // The op that reads it decodes it, so it may be stored as codes.
};

struct Value {
  enum class Kind : uint8_t { kActivation, kWeight, kWeightGradient, kInput, kLosses };

  std::string name;
  Kind kind = Kind::kActivation;
  DType type = DType::kFp32;
  int64_t cols = 1;  // An activation has one row a token.
  Sharding sharding = Sharding::kReplicated;
  int index = 0;            // Of its parameter, or its Input. Of losses, 0 is the tokens' and i the ith balance loss.
  int64_t fixed_rows = 0;   // If not 0, the activation has this many rows whatever the micro-batch.
  int64_t spare_bytes = 0;  // An activation's room beyond its rows.
};

// What a block computes again in the backward pass instead of keeping it. Each level includes those before it.
enum class Recompute : uint8_t { kNone, kCheap, kMlp, kProjections, kAll };

struct Node {
  std::shared_ptr<const Op> op;
  std::vector<ValueId> inputs;  // kNoValue stands for an operand that is left out.
  std::vector<ValueId> outputs;
  Recompute dropped_at = Recompute::kAll;  // The first level that does not keep its outputs.
  bool in_place = false;                   // The first output overwrites the first input.
  // A value of the forward pass that the op can make again on the side, over its second input. The last output, which
  // is otherwise left out, takes it.
  ValueId remakes = kNoValue;
  int block = 0;
};

struct GraphOptions {
  DType type = DType::kFp32;  // Of weights and activations.
  DType gradient_type = type;
  Mesh mesh;
  std::function<bool(const std::string& tensor)> is_frozen;
  bool masked_lm = false;  // A token predicts its own label, not the next. The model's family sets this.
  Abilities device;        // Ops choose their kernels by these two.
  bool deterministic = false;
  bool fused_products = true;                                // Where the device can. Tests compare without.
  bool fp8_products = false;                                 // For the products that allow it.
  std::function<Codes(const std::string& tensor)> codes_of;  // Asked only for the frozen weights of projections.
};

// A model as a list of nodes in the order they run. It holds no data and no batch size.
class Graph {
 public:
  explicit Graph(GraphOptions options);

  // Declares tensors of equal width. They become one parameter, or one for each run of frozen or trainable tensors.
  std::vector<ValueId> fused_parameters(const std::vector<TensorInfo>& parts, Initializer initializer,
                                        const Split& split);
  ValueId parameter(const TensorInfo& tensor, Initializer initializer, const Split& split = {});
  // A tensor that the model stores and nothing trains.
  ValueId constant(const TensorInfo& tensor, Initializer initializer);

  ValueId input(Input input) const { return static_cast<ValueId>(input); }
  ValueId losses() const { return kInputs; }
  // One float for a router's balance loss, summed over the micro-batch's tokens. It follows the tokens' losses.
  ValueId add_balance_loss() {
    return add_value({.name = "balance loss", .kind = Value::Kind::kLosses, .index = ++balance_losses_});
  }
  int balance_losses() const { return balance_losses_; }
  bool masked_lm() const { return options_.masked_lm; }
  ValueId add_value(Value value);
  ValueId activation(const std::string& name, int64_t cols, Sharding sharding);
  void add_node(Node node);
  std::vector<Node>& nodes() { return nodes_; }  // For an op that joins others.

  // Later nodes belong to a new block. Blocks are the unit of recomputation; what passes between them is always kept.
  void begin_block(std::string name);

  // The value under another sharding. An axis of size 1 vanishes, and then this is the same value. With sequence
  // parallelism, what would be replicated is sharded by rows instead.
  ValueId redistribute(ValueId value, Sharding to);

  // While this is set, sequence parallelism leaves new values and weights alone. For ops that need whole rows.
  void keep_tokens_whole(bool keep) { tokens_whole_ = keep; }

  // One tensor rank's share of `count` things. Refuses if they do not divide.
  int64_t share(int64_t count, std::string_view what) const;

  DType type() const { return options_.type; }
  DType gradient_type() const { return options_.gradient_type; }
  const Abilities& device() const { return options_.device; }
  bool deterministic() const { return options_.deterministic; }
  bool fused_products() const { return options_.fused_products; }
  bool fp8_products() const { return options_.fp8_products; }
  const Mesh& mesh() const { return options_.mesh; }
  const Value& value(ValueId id) const { return values_[id]; }
  const Parameter& parameter_of(ValueId weight) const { return parameters_[values_[weight].index]; }
  const std::vector<Value>& values() const { return values_; }
  const std::vector<Node>& nodes() const { return nodes_; }
  const std::vector<Parameter>& parameters() const { return parameters_; }
  const std::vector<std::string>& blocks() const { return blocks_; }
  std::vector<TensorInfo> tensors() const;

 private:
  bool splits_tokens() const { return mesh().splits_tokens() && !tokens_whole_; }
  Sharding on_mesh(Sharding sharding) const;
  Sharding weight_on_mesh(Sharding sharding) const;

  GraphOptions options_;
  std::vector<Value> values_;
  std::vector<Node> nodes_;
  std::vector<Parameter> parameters_;
  std::vector<std::string> blocks_;
  int balance_losses_ = 0;
  bool tokens_whole_ = false;
};

}  // namespace spillway

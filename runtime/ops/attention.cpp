#include <algorithm>

#include "runtime/base/error.h"
#include "runtime/graph/autodiff.h"
#include "runtime/ops/attention_path.h"
#include "runtime/ops/ops.h"
#include "runtime/ops/plain_attention.h"

namespace spillway::ops {
namespace {

// The plain kernels are too small to fill a GPU, so each takes about as long as this many empty ones.
constexpr double kLaunchesAPlainKernel = 2;

// Rows go to the kernels in pieces of about this many tokens, which caps the workspace and still fills a GPU.
int64_t tokens_a_piece(const Extent& extent) {
  constexpr int64_t kTokens = 8192;
  return std::min(extent.tokens, std::max(extent.longest_row, kTokens / extent.longest_row * extent.longest_row));
}

// A bound on what cuDNN asks for, so that a plan needs no GPU.
int64_t cudnn_workspace(const AttentionShape& shape, const Extent& extent, bool backward) {
  constexpr int64_t kTables = 64 * 1024;
  if (!backward) return kTables;
  // A compact copy of the gradients, the queries' in fp32, and with grouped heads those of keys and values ungrouped.
  const int64_t fp32_copies = shape.heads == shape.kv_heads ? 1 : 3;
  const int64_t token_bytes = 2 * shape.qkv_width() + 4 * fp32_copies * shape.query_width() + 16 * int64_t{shape.heads};
  return kTables + round_up(tokens_a_piece(extent), 128) * token_bytes;
}

// Forward: qkv, row starts -> out, statistics. Backward: those four, out_gradient -> qkv gradient.
class Attention final : public Op {
 public:
  Attention(const Graph& graph, const AttentionShape& shape, const DropoutSite& dropout, bool backward)
      : shape_(shape),
        dropout_(dropout),
        type_(graph.type()),
        device_(graph.device()),
        choice_(choose_attention(device_, graph.deterministic(), shape, type_)),
        backward_(backward) {}
  std::string_view name() const override { return backward_ ? "attention gradient" : "attention"; }

  Cost cost(const TaskShape& task) const override {
    const auto row = static_cast<double>(task.extent.longest_row);
    const double reach = shape_.window > 0 ? std::min<double>(shape_.window, row) : row;
    const double keys_a_query = shape_.causal ? reach * (1 - reach / (2 * row)) : row;
    const double products = backward_ ? 5 : 2;
    const auto tokens = static_cast<double>(task.extent.tokens);
    const auto width = static_cast<double>(shape_.query_width());
    const bool portable = choice_.path == AttentionPath::kPortable && !trains_plain();
    // What does not grow with the row, in passes over the queries: conversions, and the blocks on the diagonal.
    const double passes = backward_ ? (portable ? 6 : 19) : 3;
    Cost cost{.attention_flops = 2 * products * keys_a_query * tokens * width,
              .bytes = passes * tokens * width * static_cast<double>(size_of(type_))};
    if (portable) cost.attention_slowdown = portable_slowdown(device_, shape_, backward_);
    // The CPU's rate is that of the plain kernels. On a GPU their scores pass through memory several times, and each
    // block of queries takes several launches for each head of a group.
    if (trains_plain() && (device_.is_gpu() || dropout_.rate() > 0)) {
      cost.bytes += 10 * products * keys_a_query * tokens * shape_.heads;
    }
    if (trains_plain() && device_.is_gpu()) {
      const double blocks = tokens / std::min<double>(row, kPlainQueriesABlock) * shape_.heads / shape_.kv_heads;
      cost.more_launches = blocks * (backward_ ? 7 : 3) * kLaunchesAPlainKernel;
    }
    return cost;
  }

  int64_t workspace_bytes(const TaskShape& task) const override {
    return std::max(fused_workspace(task.extent),
                    trains_plain() ? plain_attention_workspace(shape_, type_, task.extent.longest_row, backward_) : 0);
  }

  void run(const Launch& launch) const override {
    const std::span<const int32_t> starts = launch.batch.row_starts;
    const int64_t most_tokens = tokens_a_piece(launch.batch.extent);
    for (size_t first = 0, end = 1; first + 1 < starts.size(); first = end++) {
      while (end + 1 < starts.size() && end - first < kMostRowsAPiece &&
             starts[end + 1] - starts[first] <= most_tokens) {
        ++end;
      }
      const auto rows = [&](size_t operand) {
        return launch[operand].row_range(starts[first], starts[end] - starts[first]);
      };
      const AttentionPiece piece{shape_,
                                 starts.subspan(first, end - first + 1),
                                 launch.data<int32_t>(1) + first,
                                 launch.batch.extent.longest_row,
                                 most_tokens,
                                 rows(0),
                                 rows(2),
                                 rows(3),
                                 backward_ ? rows(4) : Matrix{},
                                 backward_ ? rows(5) : Matrix{},
                                 launch.workspace};
      const Dropout dropout = dropout_.in(launch.batch, starts[first]);
      if (choice_.path == AttentionPath::kPlain || dropout.rate > 0) {
        (backward_ ? plain_attention_backward : plain_attention)(launch.kernels, piece, dropout);
      } else {
        FusedAttention& fused = fused_kernels(launch.kernels, piece);
        backward_ ? fused.backward(piece) : fused.forward(piece);
      }
    }
  }

  void backward(Backward& backward, const Node& node) const override {
    const ValueId gradient = backward.gradient_like(node.inputs[0]);
    backward.add_node(
        {std::make_shared<Attention>(backward.graph(), shape_, dropout_, true),
         {node.inputs[0], node.inputs[1], node.outputs[0], node.outputs[1], backward.take(node.outputs[0])},
         {gradient}});
    backward.give(node.inputs[0], gradient);
  }

  std::string slow_path() const override {
    const bool drops = choice_.path != AttentionPath::kPlain && dropout_.rate() > 0;
    return drops ? "attention is not fused, since the model's config gives it dropout" : choice_.why_slow;
  }

 private:
  // Evaluation has no dropout, and takes the chosen kernels all the same.
  bool trains_plain() const { return choice_.path == AttentionPath::kPlain || dropout_.rate() > 0; }

  int64_t fused_workspace(const Extent& extent) const {
    if (choice_.path == AttentionPath::kCudnn) return cudnn_workspace(shape_, extent, backward_);
    if (choice_.path == AttentionPath::kPlain || !backward_) return 0;
    return round_up(tokens_a_piece(extent) * shape_.heads * PortableAttention::kBackwardBytesAQuery, kAlignment);
  }

  FusedAttention& fused_kernels(Kernels& kernels, const AttentionPiece& piece) const {
    if (choice_.path == AttentionPath::kPortable ||
        (backward_ && prefers_portable_backward(device_, shape_, piece.row_starts, piece.longest_row))) {
      return kernels.of<PortableAttention>();
    }
    return kernels.of<CudnnAttention>();
  }

  AttentionShape shape_;
  DropoutSite dropout_;
  DType type_;
  Abilities device_;
  AttentionChoice choice_;
  bool backward_;
};

}  // namespace

ValueId attention(Graph& graph, ValueId qkv, const AttentionShape& shape, const DropoutSite& dropout, ValueId sinks) {
  if (sinks != kNoValue) fail("no kernel takes attention sinks");
  if (shape.kv_heads < 1 || shape.heads % shape.kv_heads != 0 || graph.value(qkv).cols != shape.qkv_width()) {
    fail("{} columns do not make {} query heads and {} key and value heads of size {}", graph.value(qkv).cols,
         shape.heads, shape.kv_heads, shape.head_size);
  }
  const ValueId out = graph.activation("attention", shape.query_width(), graph.value(qkv).sharding);
  const ValueId statistics = graph.add_value({.name = graph.value(out).name + " statistics", .cols = shape.heads});
  const int64_t first_head = int64_t{shape.kv_heads} * graph.mesh().coordinate(Group::kTensor);
  graph.add_node({std::make_shared<Attention>(graph, shape, dropout.from_head(first_head), false),
                  {qkv, graph.input(Input::kRowStarts)},
                  {out, statistics}});
  return out;
}

}  // namespace spillway::ops

#include <algorithm>

#include "runtime/base/error.h"
#include "runtime/graph/autodiff.h"
#include "runtime/kernels/sums.h"
#include "runtime/ops/attention_path.h"
#include "runtime/ops/ops.h"
#include "runtime/ops/plain_attention.h"
#include "runtime/ops/weight_gradient.h"

namespace spillway::ops {
namespace {

// The plain kernels are too small to fill a GPU, so each takes about as long as this many empty ones.
constexpr double kLaunchesAPlainKernel = 2;

// Rows go to cuDNN in pieces of about this many tokens, which caps the workspace and still fills a GPU.
int64_t cudnn_piece(const Extent& extent) {
  constexpr int64_t kTokens = 8192;
  return std::min(extent.tokens, std::max(extent.longest_row, kTokens / extent.longest_row * extent.longest_row));
}

// A bound on what cuDNN asks for, so that a plan needs no GPU.
int64_t cudnn_workspace(const AttentionShape& shape, const Extent& extent, bool backward) {
  constexpr int64_t kTables = 64 * 1024;
  if (!backward) return kTables;
  // A compact copy of the gradients, the queries' in fp32, and with grouped heads those of keys and values ungrouped.
  // Where the heads go in parts, the inputs' copy lies here too.
  const int parts = CudnnAttention::parts(shape, extent.longest_row);
  const int64_t fp32_copies = shape.heads == shape.kv_heads ? 1 : 3;
  const int64_t token_bytes =
      (parts > 1 ? 4 : 2) * shape.qkv_width() + 4 * fp32_copies * shape.query_width() + 16 * int64_t{shape.heads};
  return kTables + round_up(cudnn_piece(extent), 128) * token_bytes / parts;
}

// The forward pass writes the two after the sinks, and the backward pass the last two.
enum Operand : uint8_t { kQkv, kRowStarts, kSinks, kOut, kStatistics, kOutGradient, kQkvGradient, kSinksGradient };

struct Role {
  bool backward = false;
  bool has_sinks = false;
  bool only_sinks = false;  // Train. The kernels' gradient of qkv then goes to the workspace.
};

class Attention final : public Op {
 public:
  Attention(const Graph& graph, const AttentionShape& shape, const DropoutSite& dropout, const Role& role)
      : shape_(shape),
        dropout_(dropout),
        type_(graph.type()),
        device_(graph.device()),
        choice_(choose_attention(device_, graph.deterministic(), shape, type_)),
        backward_(role.backward),
        has_sinks_(role.has_sinks),
        only_sinks_(role.only_sinks) {}
  std::string_view name() const override { return backward_ ? "attention gradient" : "attention"; }

  Cost cost(const TaskShape& task) const override {
    const int64_t row = task.extent.typical_row();
    const bool packed = row < task.extent.longest_row;
    const double keys = keys_a_query(shape_, row);
    const double products = backward_ ? 5 : 2;
    const auto tokens = static_cast<double>(task.extent.tokens);
    const auto width = static_cast<double>(shape_.query_width());
    const AttentionPath path =
        trains_plain() ? AttentionPath::kPlain : path_for_rows(choice_.path, device_, shape_, row, packed);
    const AttentionPrice price = price_of(path, device_, shape_, packed, backward_);
    const double passes = price.passes + (has_sinks_ && path == AttentionPath::kCudnn ? 2 : 0);
    Cost cost{.attention_flops = 2 * products * keys * tokens * width,
              .bytes = passes * tokens * width * static_cast<double>(size_of(type_)),
              .attention_slowdown = price.slowdown};
    // The CPU's rate is that of the plain kernels. On a GPU their scores pass through memory several times, and each
    // block of queries takes several launches for each head of a group.
    if (trains_plain() && (device_.is_gpu() || dropout_.rate() > 0)) {
      cost.bytes += 10 * products * keys * tokens * shape_.heads;
    }
    if (trains_plain() && device_.is_gpu()) {
      const double blocks =
          tokens / static_cast<double>(std::min(row, kPlainQueriesABlock)) * shape_.heads / shape_.kv_heads;
      cost.more_launches = blocks * (backward_ ? 7 : 3) * kLaunchesAPlainKernel;
    }
    return cost;
  }

  int64_t workspace_bytes(const TaskShape& task) const override {
    const Extent& extent = task.extent;
    const int64_t of_sinks = Workspace::bytes_for(DType::kFp32, extent.tokens, shape_.heads) +
                             partials_workspace(extent.tokens, shape_.heads) +
                             (only_sinks_ ? Workspace::bytes_for(type_, extent.tokens, shape_.qkv_width()) : 0);
    const int64_t plain = trains_plain() ? plain_attention_workspace(shape_, type_, extent.longest_row, backward_) : 0;
    return (has_sinks_ && backward_ ? of_sinks : 0) + std::max(fused_workspace(extent), plain);
  }

  void run(const Launch& launch) const override {
    if (!backward_) return run_pieces(launch, {}, {}, launch.workspace);
    if (!has_sinks_) return run_pieces(launch, launch[kQkvGradient], {}, launch.workspace);
    const int64_t tokens = launch[kQkv].rows;
    Workspace workspace(launch.workspace);
    const Matrix terms = workspace.take(DType::kFp32, tokens, shape_.heads);
    const Matrix partials = workspace.take(DType::kFp32, partial_rows(tokens, shape_.heads), shape_.heads);
    const Matrix qkv_gradient = only_sinks_ ? workspace.take(type_, tokens, shape_.qkv_width()) : launch[kQkvGradient];
    run_pieces(launch, qkv_gradient, terms, workspace.rest());
    if (const GradientSink gradient = launch.sink(kSinksGradient)) {
      launch.kernels.of<SumKernels>().partial_sums(terms, partials);
      launch.kernels.of<SumKernels>().sum_partials(partials, gradient);
    }
  }

  void backward(Backward& backward, const Node& node) const override {
    const ValueId qkv = node.inputs[kQkv];
    const ValueId sinks = node.inputs[kSinks];
    const ValueId gradient = backward.gradient_like(qkv);
    const Role role{.backward = true, .has_sinks = has_sinks_, .only_sinks = gradient == kNoValue};
    backward.add_node(
        {std::make_shared<Attention>(backward.graph(), shape_, dropout_, role),
         {qkv, node.inputs[kRowStarts], sinks, node.outputs[0], node.outputs[1], backward.take(node.outputs[0])},
         {gradient, backward.gradient_like(sinks)}});
    backward.give(qkv, gradient);
  }

  std::string slow_path() const override {
    const bool drops = choice_.path != AttentionPath::kPlain && dropout_.rate() > 0;
    return drops ? "attention is not fused, since the model's config gives it dropout" : choice_.why_slow;
  }

 private:
  void run_pieces(const Launch& launch, Matrix qkv_gradient, Matrix sink_terms, std::span<std::byte> workspace) const {
    const std::span<const int32_t> starts = launch.batch.row_starts;
    const Extent& extent = launch.batch.extent;
    const int64_t most_tokens = may_take_cudnn(extent) ? cudnn_piece(extent) : extent.tokens;
    for (size_t first = 0, end = 1; first + 1 < starts.size(); first = end++) {
      while (end + 1 < starts.size() && end - first < kMostRowsAPiece &&
             starts[end + 1] - starts[first] <= most_tokens) {
        ++end;
      }
      const auto rows = [&](Matrix all) { return all.row_range(starts[first], starts[end] - starts[first]); };
      const AttentionPiece piece{shape_,
                                 starts.subspan(first, end - first + 1),
                                 launch.data<int32_t>(kRowStarts) + first,
                                 extent.longest_row,
                                 most_tokens,
                                 rows(launch[kQkv]),
                                 rows(launch[kOut]),
                                 rows(launch[kStatistics]),
                                 backward_ ? rows(launch[kOutGradient]) : Matrix{},
                                 rows(qkv_gradient),
                                 workspace,
                                 launch[kSinks],
                                 rows(sink_terms)};
      const Dropout dropout = dropout_.in(launch.batch, starts[first]);
      if (choice_.path == AttentionPath::kPlain || dropout.rate > 0) {
        (backward_ ? plain_attention_backward : plain_attention)(launch.kernels, piece, dropout);
      } else {
        FusedAttention& fused = fused_kernels(launch.kernels, piece);
        backward_ ? fused.backward(piece) : fused.forward(piece);
      }
    }
  }

  // Evaluation has no dropout, and takes the chosen kernels all the same.
  bool trains_plain() const { return choice_.path == AttentionPath::kPlain || dropout_.rate() > 0; }

  bool may_take_cudnn(const Extent& extent) const {
    return path_for_rows(choice_.path, device_, shape_, extent.longest_row, false) == AttentionPath::kCudnn;
  }

  int64_t fused_workspace(const Extent& extent) const {
    if (may_take_cudnn(extent)) return cudnn_workspace(shape_, extent, backward_);
    if (choice_.path == AttentionPath::kPlain || !backward_) return 0;
    return round_up(extent.tokens * shape_.heads * PortableAttention::kBackwardBytesAQuery, kAlignment);
  }

  // Both passes decide alike, since they see the same pieces.
  FusedAttention& fused_kernels(Kernels& kernels, const AttentionPiece& piece) const {
    int64_t squares = 0;
    for (size_t row = 1; row < piece.row_starts.size(); ++row) {
      const int64_t length = piece.row_starts[row] - piece.row_starts[row - 1];
      squares += length * length;
    }
    const int64_t typical_row = squares / std::max<int64_t>(1, piece.qkv.rows);
    const AttentionPath path =
        path_for_rows(choice_.path, device_, shape_, typical_row, typical_row < piece.longest_row);
    if (path == AttentionPath::kPortable) return kernels.of<PortableAttention>();
    if (path == AttentionPath::kHopper) return kernels.of<HopperAttention>();
    return kernels.of<CudnnAttention>();
  }

  AttentionShape shape_;
  DropoutSite dropout_;
  DType type_;
  Abilities device_;
  AttentionChoice choice_;
  bool backward_, has_sinks_, only_sinks_;
};

}  // namespace

ValueId attention(Graph& graph, ValueId qkv, const AttentionShape& shape, const DropoutSite& dropout, ValueId sinks) {
  if (shape.kv_heads < 1 || shape.heads % shape.kv_heads != 0 || graph.value(qkv).cols != shape.qkv_width()) {
    fail("{} columns do not make {} query heads and {} key and value heads of size {}", graph.value(qkv).cols,
         shape.heads, shape.kv_heads, shape.head_size);
  }
  if (sinks != kNoValue && graph.value(sinks).cols != shape.heads) {
    fail("{} has {} sinks for {} heads", graph.value(sinks).name, graph.value(sinks).cols, shape.heads);
  }
  if (!(shape.scale >= 0)) fail("attention cannot scale its scores by {}", shape.scale);
  const ValueId out = graph.activation("attention", shape.query_width(), graph.value(qkv).sharding);
  const ValueId statistics = graph.add_value({.name = graph.value(out).name + " statistics", .cols = shape.heads});
  const int64_t first_head = int64_t{shape.kv_heads} * graph.mesh().coordinate(Group::kTensor);
  graph.add_node(
      {std::make_shared<Attention>(graph, shape, dropout.from_head(first_head), Role{.has_sinks = sinks != kNoValue}),
       {qkv, graph.input(Input::kRowStarts), sinks},
       {out, statistics}});
  return out;
}

}  // namespace spillway::ops

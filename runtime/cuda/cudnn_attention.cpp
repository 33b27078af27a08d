#define CUDNN_FRONTEND_SKIP_JSON_LIB
#include <cudnn_frontend.h>

#include <map>

#include "runtime/base/error.h"
#include "runtime/cuda/attention/sinks.h"
#include "runtime/cuda/check.h"
#include "runtime/cuda/copy_rows.h"
#include "runtime/cuda/on_stream.h"
#include "runtime/cuda/row_tables.h"
#include "runtime/kernels/abilities.h"
#include "runtime/kernels/workspace.h"

namespace spillway {
namespace {

namespace fe = cudnn_frontend;
using Tensor = std::shared_ptr<fe::graph::Tensor_attributes>;
using Pointers = std::unordered_map<int64_t, void*>;

// The frontend numbers its own tensors from 1, and would take our pointer for one that has the same number.
enum Uid : uint16_t {
  kQ = 1000,
  kK,
  kV,
  kOut,
  kStatistics,
  kDQ,
  kDK,
  kDV,
  kDOut,
  kQueryLengths,
  kKeyLengths,
  kOffsets
};

// A tensor and its gradient share a table of offsets. The tables are numbered from kOffsets on.
constexpr int kOffsetTables = RowTables::kTensors;
static_assert(kOffsetTables == kDQ - kQ);
int table_of(Uid tensor) { return (tensor - kQ) % kOffsetTables; }

// All that a cuDNN graph depends on. Few values occur, which matters: each graph is compiled when it is first used.
struct Layout {
  int64_t rows = 0;
  int64_t length = 0;
  int64_t packed_tokens = 0;  // 0 where all rows are full, which is faster.
  int parts = 1;
  int heads = 0;  // Of one part.
  int kv_heads = 0;
  int head_size = 0;
  int window = 0;
  DType type = DType::kBf16;
  bool causal = true;
  float scale = 1;

  auto operator<=>(const Layout&) const = default;
  bool packed() const { return packed_tokens > 0; }

  // For packed rows cuDNN sums the queries' gradient at the queries' own offsets, in a workspace that it sizes by the
  // gradient's stride. So each gradient must lie as its input does, and as matrices apart they need the least room.
  bool heads_apart(bool backward) const { return backward && packed(); }

  TokenStrides strides(bool backward) const {
    const int64_t queries = int64_t{heads} * head_size;
    const int64_t keys = int64_t{kv_heads} * head_size;
    const int64_t qkv = parts * (queries + 2 * keys);
    if (heads_apart(backward)) return {queries, keys, keys, parts * queries, heads};
    return {qkv, qkv, qkv, parts * queries, heads};
  }
};

Layout layout_of(const AttentionPiece& piece) {
  const AttentionShape& shape = piece.shape;
  const int window = shape.window < piece.longest_row ? shape.window : 0;
  const int parts = CudnnAttention::parts(shape, piece.longest_row);
  Layout layout{std::ssize(piece.row_starts) - 1,
                piece.longest_row,
                0,
                parts,
                shape.heads / parts,
                shape.kv_heads / parts,
                shape.head_size,
                window,
                piece.qkv.type,
                shape.causal,
                shape.score_scale()};
  if (piece.qkv.rows != layout.rows * piece.longest_row || piece.longest_row % 128 != 0) {
    layout.rows = layout.rows <= kMostRowsAPiece / 4 ? kMostRowsAPiece / 4 : kMostRowsAPiece;
    layout.length = round_up(piece.longest_row, 128);
    layout.packed_tokens = round_up(piece.most_tokens, 128);
  }
  return layout;
}

class GraphBuilder {
 public:
  GraphBuilder(const Layout& layout, bool backward) : layout_(layout), backward_(backward) {
    graph_->set_io_data_type(layout.type == DType::kBf16 ? fe::DataType_t::BFLOAT16 : fe::DataType_t::HALF)
        .set_intermediate_data_type(fe::DataType_t::FLOAT)
        .set_compute_data_type(fe::DataType_t::FLOAT);
    q_ = input(kQ, layout.heads);
    k_ = input(kK, layout.kv_heads);
    v_ = input(kV, layout.kv_heads);
  }

  std::shared_ptr<fe::graph::Graph> build() { return backward_ ? backward() : forward(); }

 private:
  std::shared_ptr<fe::graph::Graph> forward() {
    auto attributes = fe::graph::SDPA_attributes().set_generate_stats(true);
    configure(attributes);
    const auto [out, statistics] = graph_->sdpa(q_, k_, v_, attributes);
    shape_heads(out->set_output(true), kOut, layout_.heads);
    shape_statistics(statistics->set_output(true));
    return graph_;
  }

  std::shared_ptr<fe::graph::Graph> backward() {
    fe::graph::SDPA_backward_attributes attributes;
    configure(attributes);
    if (layout_.packed()) {
      attributes.set_max_total_seq_len_q(layout_.packed_tokens).set_max_total_seq_len_kv(layout_.packed_tokens);
    }
    fe::graph::Tensor_attributes statistics;
    shape_statistics(statistics);
    const auto [dq, dk, dv] = graph_->sdpa_backward(q_, k_, v_, input(kOut, layout_.heads), input(kDOut, layout_.heads),
                                                    graph_->tensor(statistics), attributes);
    shape_heads(dq->set_output(true), kDQ, layout_.heads);
    shape_heads(dk->set_output(true), kDK, layout_.kv_heads);
    shape_heads(dv->set_output(true), kDV, layout_.kv_heads);
    return graph_;
  }

  template <class Attributes>
  void configure(Attributes& attributes) {
    attributes.set_attn_scale(layout_.scale).set_causal_mask(layout_.causal);
    if (layout_.window > 0) attributes.set_diagonal_band_left_bound(layout_.window);
    if (!layout_.packed()) return;
    attributes.set_padding_mask(true)
        .set_seq_len_q(table(kQueryLengths, layout_.rows, fe::DataType_t::INT32))
        .set_seq_len_kv(table(kKeyLengths, layout_.rows, fe::DataType_t::INT32));
  }

  Tensor table(int64_t uid, int64_t size, fe::DataType_t type) {
    return graph_->tensor(fe::graph::Tensor_attributes()
                              .set_uid(uid)
                              .set_dim({size, 1, 1, 1})
                              .set_stride({1, 1, 1, 1})
                              .set_data_type(type));
  }

  void pack(fe::graph::Tensor_attributes& tensor, Uid uid) {
    if (!layout_.packed()) return;
    Tensor& offsets = offsets_[table_of(uid)];
    if (!offsets) offsets = table(int64_t{kOffsets} + table_of(uid), layout_.rows + 1, fe::DataType_t::INT64);
    tensor.set_ragged_offset(offsets);
  }

  void shape_heads(fe::graph::Tensor_attributes& tensor, Uid uid, int64_t heads) {
    const int64_t stride = layout_.strides(backward_)[table_of(uid)];
    tensor.set_uid(uid)
        .set_dim({layout_.rows, heads, layout_.length, layout_.head_size})
        .set_stride({layout_.length * stride, layout_.head_size, stride, 1});
    pack(tensor, uid);
  }

  void shape_statistics(fe::graph::Tensor_attributes& tensor) {
    const int64_t heads = layout_.heads;
    tensor.set_uid(kStatistics).set_data_type(fe::DataType_t::FLOAT).set_dim({layout_.rows, heads, layout_.length, 1});
    tensor.set_stride({heads * layout_.length, layout_.packed() ? 1 : layout_.length, layout_.packed() ? heads : 1, 1});
    pack(tensor, kStatistics);
  }

  Tensor input(Uid uid, int64_t heads) {
    fe::graph::Tensor_attributes tensor;
    shape_heads(tensor, uid, heads);
    return graph_->tensor(tensor);
  }

  Layout layout_;
  bool backward_;
  std::shared_ptr<fe::graph::Graph> graph_ = std::make_shared<fe::graph::Graph>();
  std::array<Tensor, kOffsetTables> offsets_;
  Tensor q_, k_, v_;
};

using Heads = std::array<Matrix, 3>;  // Queries, keys and values.

Matrix part_of(Matrix all, int part, int parts) { return all.columns(part * all.cols / parts, all.cols / parts); }

Heads heads_of(const AttentionShape& shape, Matrix qkv, int part, int parts) {
  return {part_of(qkv.columns(0, shape.query_width()), part, parts),
          part_of(qkv.columns(shape.query_width(), shape.key_width()), part, parts),
          part_of(qkv.columns(shape.query_width() + shape.key_width(), shape.key_width()), part, parts)};
}

// Matrices of the same shapes, one after another in `room`, each with as many rows to spare as it has.
Heads laid_apart(const Heads& heads, Matrix room) {
  Heads apart;
  for (size_t i = 0; i < heads.size(); ++i) {
    apart[i] = {room.data, room.type, heads[i].rows, heads[i].cols};
    room.data += room.rows * heads[i].cols * size_of(room.type);
  }
  return apart;
}

void point_at(const Heads& heads, Uid first, Pointers& pointers) {
  for (int i = 0; i < std::ssize(heads); ++i) pointers[first + i] = heads[i].data;
}

class CudnnKernels final : public OnStream<CudnnAttention> {
 public:
  using OnStream::OnStream;

  void forward(const AttentionPiece& piece) override { run(piece, false); }
  void backward(const AttentionPiece& piece) override { run(piece, true); }

 private:
  void run(const AttentionPiece& piece, bool backward) {
    const Layout layout = layout_of(piece);
    for (int part = 0; part < layout.parts; ++part) run_part(piece, layout, part, backward);
  }

  void run_part(const AttentionPiece& piece, const Layout& layout, int part, bool backward) {
    const auto own = [&](Matrix all) { return part_of(all, part, layout.parts); };
    Workspace workspace(piece.workspace);
    auto* tables = reinterpret_cast<RowTables*>(workspace.take(DType::kFp32, 1, sizeof(RowTables) / 4).data);
    const bool apart = layout.heads_apart(backward);
    const Heads given_inputs = heads_of(piece.shape, piece.qkv, part, layout.parts);
    const Heads given_gradients = heads_of(piece.shape, piece.qkv_gradient, part, layout.parts);
    Heads inputs = given_inputs;
    Heads gradients = given_gradients;
    if (apart) {
      const auto room = [&] { return workspace.take(layout.type, layout.packed_tokens, own(piece.qkv).cols); };
      gradients = laid_apart(inputs, room());
      inputs = laid_apart(inputs, layout.parts > 1 ? room() : piece.qkv_gradient);  // Which is free until the end.
    }
    const fe::graph::Graph& graph = find(layout, backward, workspace.rest().size());
    if (apart) copy(given_inputs, inputs);

    // The parts' statistics lie one after another.
    const Attended attended{own(piece.out), piece.statistics.row<float>(0) + part * piece.out.rows * layout.heads,
                            layout.packed() ? 1 : layout.length, own(piece.sinks)};
    Pointers pointers = {{kOut, attended.out.data}, {kStatistics, attended.statistics}};
    point_at(inputs, kQ, pointers);
    if (backward) {
      pointers[kDOut] = own(piece.out_gradient).data;
      point_at(gradients, kDQ, pointers);
    }
    if (layout.packed()) {
      write_row_tables(piece, layout.strides(backward), tables, stream_);
      pointers[kQueryLengths] = pointers[kKeyLengths] = tables->lengths;
      for (int table = 0; table < kOffsetTables; ++table) pointers[kOffsets + table] = tables->offsets[table];
      // Before 9.18, what the workspace held could turn into NaN.
      if (backward && cudnnGetVersion() < 91800) {
        check(cudaMemsetAsync(workspace.rest().data(), 0, graph.get_workspace_size(), stream_), "cudaMemsetAsync");
      }
    }
    if (fe::error_t status = graph.execute(handle(), pointers, workspace.rest().data()); status.is_bad()) {
      fail("cuDNN's attention failed: {}", status.get_message());
    }
    if (apart) copy(gradients, given_gradients);
    if (piece.sinks && !backward) add_sinks(attended, stream_);
    if (piece.sinks && backward) write_sink_terms(attended, own(piece.out_gradient), own(piece.sink_terms), stream_);
  }

  void copy(const Heads& from, const Heads& to) {
    for (size_t i = 0; i < from.size(); ++i) copy_rows(from[i], nullptr, to[i], stream_);
  }

  // The plan counted on cuDNN, so there is no other kernel to turn to.
  [[noreturn]] static void give_up(std::string_view reason) {
    fail("cuDNN {} cannot run this attention: {}. Set {}=8.0 to train without it", cudnnGetVersion(), reason,
         kPoseVariable);
  }

  const fe::graph::Graph& find(const Layout& layout, bool backward, size_t workspace_bytes) {
    std::shared_ptr<fe::graph::Graph>& graph = graphs_[{layout, backward}];
    if (!graph) {
      auto built = GraphBuilder(layout, backward).build();
      if (fe::error_t status = built->build(handle(), {fe::HeurMode_t::A}); status.is_bad())
        give_up(status.get_message());
      graph = std::move(built);
    }
    if (const auto wanted = static_cast<size_t>(graph->get_workspace_size()); wanted > workspace_bytes) {
      give_up(fmt::format("it wants {} bytes of workspace, and {} were planned", wanted, workspace_bytes));
    }
    return *graph;
  }

  cudnnHandle_t handle() {
    if (!handle_) {
      cudnnHandle_t created = nullptr;
      cudnnStatus_t status = cudnnCreate(&created);
      handle_.reset(created);
      if (status == CUDNN_STATUS_SUCCESS) status = cudnnSetStream(created, stream_);
      if (status != CUDNN_STATUS_SUCCESS) fail("cuDNN does not start: {}", cudnnGetErrorString(status));
    }
    return handle_.get();
  }

  Owned<cudnnHandle_t, cudnnDestroy> handle_;
  std::map<std::pair<Layout, bool>, std::shared_ptr<fe::graph::Graph>> graphs_;
};

}  // namespace

std::unique_ptr<CudnnAttention> CudnnAttention::on_cuda(const KernelContext& context) {
  return std::make_unique<CudnnKernels>(context);
}

}  // namespace spillway

#include "runtime/cuda/cudnn_attention.h"

#define CUDNN_FRONTEND_SKIP_JSON_LIB
#include <cudnn_frontend.h>

#include <cmath>
#include <map>

#include "runtime/cuda/check.h"
#include "runtime/cuda/row_tables.h"
#include "runtime/error.h"
#include "runtime/op.h"

namespace spillway {
namespace {

namespace fe = cudnn_frontend;
using Tensor = std::shared_ptr<fe::graph::Tensor_attributes>;
using Pointers = std::unordered_map<int64_t, void*>;

enum Uid : uint8_t { kQ = 1, kK, kV, kOut, kStatistics, kDOut, kDQ, kDK, kDV, kQueryLengths, kKeyLengths, kOffsets };

// All that a cuDNN graph depends on. Few values occur, which matters: each graph is compiled when it is first used.
struct Layout {
  int64_t rows = 0;
  int64_t length = 0;
  int64_t packed_tokens = 0;  // 0 where all rows are full, which is faster.
  int heads = 0;
  int kv_heads = 0;
  int head_size = 0;
  int window = 0;
  DType type = DType::kBf16;
  bool causal = true;

  auto operator<=>(const Layout&) const = default;
  bool packed() const { return packed_tokens > 0; }
};

Layout layout_of(const AttentionPiece& piece) {
  const AttentionShape& shape = piece.shape;
  const int window = shape.window < piece.longest_row ? shape.window : 0;
  Layout layout{std::ssize(piece.row_starts) - 1,
                piece.longest_row,
                0,
                shape.heads,
                shape.kv_heads,
                shape.head_size,
                window,
                piece.qkv.type,
                shape.causal};
  if (piece.qkv.rows != layout.rows * piece.longest_row || piece.longest_row % 128 != 0) {
    layout.rows = layout.rows <= kMostRowsAPiece / 4 ? kMostRowsAPiece / 4 : kMostRowsAPiece;
    layout.length = round_up(piece.longest_row, 128);
    layout.packed_tokens = round_up(piece.most_tokens, 128);
  }
  return layout;
}

class GraphBuilder {
 public:
  explicit GraphBuilder(const Layout& layout) : layout_(layout) {
    graph_->set_io_data_type(layout.type == DType::kBf16 ? fe::DataType_t::BFLOAT16 : fe::DataType_t::HALF)
        .set_intermediate_data_type(fe::DataType_t::FLOAT)
        .set_compute_data_type(fe::DataType_t::FLOAT);
    q_ = input(kQ, layout.heads, kQkvWidth);
    k_ = input(kK, layout.kv_heads, kQkvWidth);
    v_ = input(kV, layout.kv_heads, kQkvWidth);
  }

  std::shared_ptr<fe::graph::Graph> forward() {
    auto attributes = fe::graph::SDPA_attributes().set_generate_stats(true);
    configure(attributes);
    const auto [out, statistics] = graph_->sdpa(q_, k_, v_, attributes);
    shape_heads(out->set_output(true), kOut, layout_.heads, kQueryWidth);
    shape_statistics(statistics->set_output(true));
    return graph_;
  }

  std::shared_ptr<fe::graph::Graph> backward() {
    fe::graph::SDPA_backward_attributes attributes;
    configure(attributes);
    const bool packed = layout_.packed();
    if (packed)
      attributes.set_max_total_seq_len_q(layout_.packed_tokens).set_max_total_seq_len_kv(layout_.packed_tokens);
    fe::graph::Tensor_attributes statistics;
    shape_statistics(statistics);
    const auto [dq, dk, dv] =
        graph_->sdpa_backward(q_, k_, v_, input(kOut, layout_.heads, kQueryWidth),
                              input(kDOut, layout_.heads, kQueryWidth), graph_->tensor(statistics), attributes);
    shape_heads(dq->set_output(true), kDQ, layout_.heads, packed ? kQueryWidth : kQkvWidth);
    shape_heads(dk->set_output(true), kDK, layout_.kv_heads, packed ? kKeyWidth : kQkvWidth);
    shape_heads(dv->set_output(true), kDV, layout_.kv_heads, packed ? kKeyWidth : kQkvWidth);
    return graph_;
  }

 private:
  template <class Attributes>
  void configure(Attributes& attributes) {
    attributes.set_attn_scale(1 / std::sqrt(static_cast<float>(layout_.head_size))).set_causal_mask(layout_.causal);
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

  void pack(fe::graph::Tensor_attributes& tensor, RowWidth width) {
    if (!layout_.packed()) return;
    Tensor& offsets = offsets_[width];
    if (!offsets) offsets = table(int64_t{kOffsets} + width, layout_.rows + 1, fe::DataType_t::INT64);
    tensor.set_ragged_offset(offsets);
  }

  void shape_heads(fe::graph::Tensor_attributes& tensor, Uid uid, int64_t heads, RowWidth width) {
    const int64_t stride = (width == kQkvWidth ? layout_.heads + 2 * layout_.kv_heads : heads) * layout_.head_size;
    tensor.set_uid(uid)
        .set_dim({layout_.rows, heads, layout_.length, layout_.head_size})
        .set_stride({layout_.length * stride, layout_.head_size, stride, 1});
    pack(tensor, width);
  }

  void shape_statistics(fe::graph::Tensor_attributes& tensor) {
    const int64_t heads = layout_.heads;
    tensor.set_uid(kStatistics).set_data_type(fe::DataType_t::FLOAT).set_dim({layout_.rows, heads, layout_.length, 1});
    tensor.set_stride({heads * layout_.length, layout_.packed() ? 1 : layout_.length, layout_.packed() ? heads : 1, 1});
    pack(tensor, kHeadCount);
  }

  Tensor input(Uid uid, int64_t heads, RowWidth width) {
    fe::graph::Tensor_attributes tensor;
    shape_heads(tensor, uid, heads, width);
    return graph_->tensor(tensor);
  }

  Layout layout_;
  std::shared_ptr<fe::graph::Graph> graph_ = std::make_shared<fe::graph::Graph>();
  std::array<Tensor, RowTables::kWidths> offsets_;
  Tensor q_, k_, v_;
};

void point_at_heads(Pointers& pointers, Uid first, const AttentionShape& shape, Matrix qkv) {
  pointers[first] = qkv.data;
  pointers[first + 1] = qkv.columns(shape.query_width(), 0).data;
  pointers[first + 2] = qkv.columns(shape.query_width() + shape.key_width(), 0).data;
}

}  // namespace

class CudnnAttention::State {
 public:
  State(cudaStream_t stream, Kernels& kernels) : stream_(stream), kernels_(kernels) {}

  bool run(const AttentionPiece& piece, bool backward) {
    const AttentionShape& shape = piece.shape;
    if (piece.qkv.type == DType::kFp32 || shape.head_size % 8 != 0) return false;
    const Layout layout = layout_of(piece);
    Workspace workspace(piece.workspace);
    auto* tables = reinterpret_cast<RowTables*>(workspace.take(DType::kFp32, 1, sizeof(RowTables) / 4).data);
    // The backward pass needs the statistics of a fused forward pass.
    const fe::graph::Graph* graph = find(layout, false, workspace.rest().size());
    if (graph == nullptr) return false;

    Pointers pointers = {{kOut, piece.out.data}, {kStatistics, piece.statistics.data}};
    point_at_heads(pointers, kQ, shape, piece.qkv);
    std::vector<Matrix> compact;
    if (backward) {
      pointers[kDOut] = piece.out_gradient.data;
      point_at_heads(pointers, kDQ, shape, piece.qkv_gradient);
      // With packed rows cuDNN sizes its workspace by the gradients' stride, so they are made compact and then moved.
      for (int uid = kDQ; layout.packed() && uid <= kDV; ++uid) {
        const int64_t width = uid == kDQ ? shape.query_width() : shape.key_width();
        compact.push_back(workspace.take(layout.type, layout.packed_tokens, width).row_range(0, piece.qkv.rows));
        pointers[uid] = compact.back().data;
      }
      graph = find(layout, true, workspace.rest().size());
      if (graph == nullptr) return false;
    }
    if (layout.packed()) {
      write_row_tables(piece, tables, stream_);
      pointers[kQueryLengths] = pointers[kKeyLengths] = tables->lengths;
      for (int width = 0; width < RowTables::kWidths; ++width) pointers[kOffsets + width] = tables->offsets[width];
      // Before 9.18, what the workspace held could turn into NaN.
      if (backward && cudnnGetVersion() < 91800) kernels_.fill(workspace.rest().data(), graph->get_workspace_size(), 0);
    }
    if (fe::error_t status = graph->execute(handle(), pointers, workspace.rest().data()); status.is_bad()) {
      fail("cuDNN's attention failed: {}", status.get_message());
    }
    int64_t column = 0;
    for (const Matrix& part : compact) {
      kernels_.copy(part, piece.qkv_gradient.columns(column, part.cols));
      column += part.cols;
    }
    return true;
  }

 private:
  const fe::graph::Graph* find(const Layout& layout, bool backward, size_t workspace_bytes) {
    const auto [entry, is_new] = graphs_.try_emplace({layout, backward});
    if (is_new) {
      const auto graph = backward ? GraphBuilder(layout).backward() : GraphBuilder(layout).forward();
      if (graph->build(handle(), {fe::HeurMode_t::A}).is_good()) entry->second = graph;
    }
    const fe::graph::Graph* graph = entry->second.get();
    return graph != nullptr && static_cast<size_t>(graph->get_workspace_size()) <= workspace_bytes ? graph : nullptr;
  }

  // Made on first use, so that fp32 runs do not load cuDNN's engines.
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

  cudaStream_t stream_;
  Kernels& kernels_;
  Owned<cudnnHandle_t, cudnnDestroy> handle_;
  std::map<std::pair<Layout, bool>, std::shared_ptr<fe::graph::Graph>> graphs_;  // Null where cuDNN refused.
};

CudnnAttention::CudnnAttention(cudaStream_t stream, Kernels& kernels)
    : state_(std::make_unique<State>(stream, kernels)) {}

CudnnAttention::~CudnnAttention() = default;

bool CudnnAttention::forward(const AttentionPiece& piece) { return state_->run(piece, false); }

bool CudnnAttention::backward(const AttentionPiece& piece) { return state_->run(piece, true); }

}  // namespace spillway

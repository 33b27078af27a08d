#include "runtime/ops/plain_attention.h"

#include <algorithm>

#include "runtime/kernels/basic.h"
#include "runtime/kernels/dropout.h"
#include "runtime/kernels/product.h"
#include "runtime/kernels/softmax.h"

namespace spillway::ops {
namespace {

int64_t queries_a_block(int64_t longest_row) { return std::min(longest_row, kPlainQueriesABlock); }
int64_t score_stride(int64_t keys) { return round_up(keys, 8); }

// One block of one row's queries, for one query head of each key head.
class Block {
 public:
  Block(Kernels& kernels, const AttentionPiece& piece, const Dropout& dropout, int64_t row_start, int64_t length,
        int64_t first_query, int member, Workspace workspace)
      : kernels_(kernels),
        shape_(piece.shape),
        query_row_(row_start + first_query),
        queries_(std::min(kPlainQueriesABlock, length - first_query)),
        member_(member),
        dropout_{dropout.rate, dropout.key.with(member), dropout.first_token + query_row_, queries_,
                 dropout.first_head} {
    first_key_ = shape_.window > 0 ? std::max<int64_t>(0, first_query - shape_.window + 1) : 0;
    keys_ = (shape_.causal ? first_query + queries_ : length) - first_key_;
    band_ = {queries_, first_query - first_key_, shape_.window, shape_.causal ? 0 : keys_};
    const auto from_member = [&](Matrix by_head) { return by_head.columns(member, shape_.heads - member); };
    sinks_ = {from_member(piece.sinks), from_member(piece.sink_terms.row_range(query_row_, queries_)), queries_,
              shape_.heads / shape_.kv_heads};
    const Matrix keys = piece.qkv.row_range(row_start + first_key_, keys_);
    q = query_heads(piece.qkv);
    k = keys.columns(shape_.query_width(), shape_.head_size);
    v = keys.columns(shape_.query_width() + shape_.key_width(), shape_.head_size);
    scores = workspace.take(DType::kFp32, shape_.kv_heads * queries_, score_stride(keys_)).columns(0, keys_);
    probabilities = workspace.take(q.type, scores.rows, scores.stride).columns(0, keys_);
    against_keys(q, k, scale());
    softmax();
  }

  void softmax() const { kernels_.of<SoftmaxKernels>().softmax(scores, band_, probabilities, sinks_); }
  void softmax_backward() const { kernels_.of<SoftmaxKernels>().softmax_backward(scores, probabilities, sinks_); }

  // Says whether there is any dropout.
  bool drop(Matrix by_score) const {
    if (dropout_.rate > 0) kernels_.of<DropoutKernels>().dropout(by_score, dropout_, {}, by_score);
    return dropout_.rate > 0;
  }

  float scale() const { return shape_.score_scale(); }

  Matrix query_heads(Matrix all) const {
    return all.row_range(query_row_, queries_).columns(int64_t{member_} * shape_.head_size, shape_.head_size);
  }

  // scores = by_query * by_key^T
  void against_keys(Matrix by_query, Matrix by_key, float scale) const {
    kernels_.of<ProductKernels>().multiply({.a = by_query,
                                            .b = by_key,
                                            .out = scores.row_range(0, queries_),
                                            .transpose_b = true,
                                            .scale = scale,
                                            .batch = shape_.kv_heads,
                                            .a_step = query_step(),
                                            .b_step = shape_.head_size,
                                            .out_step = score_step()});
  }

  // by_query = probabilities * by_key
  void mix_keys(Matrix by_key, Matrix by_query, float scale) const {
    kernels_.of<ProductKernels>().multiply({.a = probabilities.row_range(0, queries_),
                                            .b = by_key,
                                            .out = by_query,
                                            .scale = scale,
                                            .batch = shape_.kv_heads,
                                            .a_step = score_step(),
                                            .b_step = shape_.head_size,
                                            .out_step = query_step()});
  }

  // sums += probabilities^T * by_query, where `sums` has a row for each key of the row
  void mix_queries(Matrix by_query, Matrix sums, float scale) const {
    const Matrix out = sums.row_range(first_key_, keys_).columns(0, shape_.head_size);
    kernels_.of<ProductKernels>().multiply({.a = probabilities.row_range(0, queries_),
                                            .b = by_query,
                                            .out = out,
                                            .transpose_a = true,
                                            .scale = scale,
                                            .addend = out,
                                            .batch = shape_.kv_heads,
                                            .a_step = score_step(),
                                            .b_step = query_step(),
                                            .out_step = shape_.head_size});
  }

  Matrix q, k, v, scores, probabilities;

 private:
  int64_t query_step() const { return shape_.query_width() / shape_.kv_heads; }
  int64_t score_step() const { return queries_ * scores.stride; }

  Kernels& kernels_;
  AttentionShape shape_;
  int64_t query_row_, queries_, first_key_, keys_;
  int member_;
  Dropout dropout_;
  CausalBand band_;
  SoftmaxSinks sinks_;
};

template <class Body>
void for_each_row(const AttentionPiece& piece, const Body& body) {
  for (size_t row = 0; row + 1 < piece.row_starts.size(); ++row) {
    body(piece.row_starts[row] - piece.row_starts[0], piece.row_starts[row + 1] - piece.row_starts[row]);
  }
}

template <class Body>
void for_each_block(Kernels& kernels, const AttentionPiece& piece, const Dropout& dropout, int64_t start,
                    int64_t length, Workspace workspace, const Body& body) {
  for (int64_t first = 0; first < length; first += kPlainQueriesABlock) {
    for (int member = 0; member < piece.shape.heads / piece.shape.kv_heads; ++member) {
      body(Block(kernels, piece, dropout, start, length, first, member, workspace));
    }
  }
}

}  // namespace

int64_t plain_attention_workspace(const AttentionShape& shape, DType type, int64_t longest_row, bool backward) {
  const int64_t rows = shape.kv_heads * queries_a_block(longest_row);
  const int64_t stride = score_stride(longest_row);
  return Workspace::bytes_for(DType::kFp32, rows, stride) + Workspace::bytes_for(type, rows, stride) +
         (backward ? Workspace::bytes_for(DType::kFp32, longest_row, 2 * shape.key_width()) : 0);
}

void plain_attention(Kernels& kernels, const AttentionPiece& piece, const Dropout& dropout) {
  for_each_row(piece, [&](int64_t start, int64_t length) {
    for_each_block(kernels, piece, dropout, start, length, Workspace(piece.workspace), [&](const Block& block) {
      block.drop(block.probabilities);
      block.mix_keys(block.v, block.query_heads(piece.out), 1);
    });
  });
}

void plain_attention_backward(Kernels& kernels, const AttentionPiece& piece, const Dropout& dropout) {
  const int64_t key_width = piece.shape.key_width();
  for_each_row(piece, [&](int64_t start, int64_t length) {
    Workspace workspace(piece.workspace);
    const Matrix sums = workspace.take(DType::kFp32, length, 2 * key_width);
    kernels.of<BasicKernels>().fill(sums.data, sums.bytes(), 0);
    for_each_block(kernels, piece, dropout, start, length, workspace, [&](const Block& block) {
      const Matrix out_gradient = block.query_heads(piece.out_gradient);
      const bool dropped = block.drop(block.probabilities);
      block.mix_queries(out_gradient, sums.columns(key_width, key_width), 1);
      if (dropped) block.softmax();  // Its derivative needs all the probabilities.
      block.against_keys(out_gradient, block.v, 1);
      block.drop(block.scores);
      block.softmax_backward();
      block.mix_keys(block.k, block.query_heads(piece.qkv_gradient), block.scale());
      block.mix_queries(block.q, sums, block.scale());
    });
    kernels.of<BasicKernels>().copy(
        sums, piece.qkv_gradient.row_range(start, length).columns(piece.shape.query_width(), sums.cols));
  });
}

}  // namespace spillway::ops

#pragma once

#include <cmath>
#include <cstdint>
#include <span>

#include "runtime/base/matrix.h"

namespace spillway {

// out = scale * op(a) * op(b) + addend + bias, summed in fp32. The addend may be `out` itself.
struct Product {
  Matrix a;
  Matrix b;
  Matrix out;
  bool transpose_a = false;
  bool transpose_b = false;
  float scale = 1;
  Matrix addend;
  Matrix bias;
  int64_t batch = 1;  // That many products, each operand moving on by its step, in elements.
  int64_t a_step = 0;
  int64_t b_step = 0;
  int64_t out_step = 0;

  int64_t depth() const { return transpose_a ? a.rows : a.cols; }
};

// An RMS norm over each run of weight.cols columns of x: the whole row, or each head.
struct Norm {
  Matrix x;
  Matrix weight;
  float epsilon = 0;
};

struct NormGradients {
  Matrix of_output;
  Matrix addend;  // Optional; added to `of_input`.
  Matrix of_input;
  Matrix partials;  // fp32. Row i gets the weight's gradient summed over runs i, i + rows, i + 2 * rows and so on.
};

enum class Gelu : uint8_t { kErf, kTanh };

// Which elements are zeroed is a function of the key, the token and the column. Rows cycle through `tokens` tokens, one
// cycle a head.
struct Dropout {
  float rate = 0;  // Below 1.
  RandomKey key;
  int64_t first_token = 0;
  int64_t tokens = 1;
  int64_t first_head = 0;

  SPILLWAY_INLINE RandomKey row_key(int64_t row) const {
    return key.with(first_token + row % tokens).with(first_head + row / tokens);
  }

  SPILLWAY_INLINE float factor(RandomKey row, int64_t column) const {
    return row.bits(static_cast<uint32_t>(column)) < static_cast<uint32_t>(rate * 0x1p32F) ? 0 : 1 / (1 - rate);
  }
};

constexpr int kMostRopePairs = 256;

// Rotates, in each head, element i with element i + pairs, by position * frequencies[i].
struct Rotation {
  const int32_t* positions = nullptr;
  std::span<const float> frequencies;  // In host memory.
  float scale = 1;
  bool inverse = false;
};

// Which keys each row of a block of scores sees. Rows cycle through `queries` queries, one cycle a head.
struct CausalBand {
  int64_t queries = 0;
  int64_t first_query = 0;  // Counted from the block's first key.
  int64_t window = 0;
  int64_t all_keys = 0;  // If not 0, every query sees this many, later ones too.

  SPILLWAY_INLINE int64_t end(int64_t row) const { return all_keys > 0 ? all_keys : first_query + row % queries + 1; }
  SPILLWAY_INLINE int64_t begin(int64_t row) const { return window > 0 && end(row) > window ? end(row) - window : 0; }
};

struct AttentionShape {
  int heads = 0;
  int kv_heads = 0;
  int head_size = 0;
  int window = 0;      // The keys that a query sees, itself included; 0 is all.
  bool causal = true;  // Otherwise a query sees its whole row.

  int64_t query_width() const { return int64_t{heads} * head_size; }
  int64_t key_width() const { return int64_t{kv_heads} * head_size; }
  int64_t qkv_width() const { return query_width() + 2 * key_width(); }
};

// Attention over some whole rows of a micro-batch. The matrices start at the first of these rows.
struct AttentionPiece {
  AttentionShape shape;
  std::span<const int32_t> row_starts;  // In host memory, with the end of the last row; the first need not be 0.
  const int32_t* device_row_starts = nullptr;
  int64_t longest_row = 0;  // The bounds that the plan allows for.
  int64_t most_tokens = 0;
  Matrix qkv;
  Matrix out;
  Matrix statistics;  // fp32, tokens x heads, laid out as the backend likes.
  Matrix out_gradient;
  Matrix qkv_gradient;
  std::span<std::byte> workspace;
  Dropout dropout;  // Of the probabilities. Fused kernels are not given a piece that has any.
};

constexpr int kMostRowsAPiece = 64;

constexpr int kMostExperts = 1024;
constexpr int kMostExpertsAToken = 32;

// Each token's choice of experts. A slot is one choice of one token, and arrays of slots run token by token.
struct Routing {
  Matrix logits;  // Tokens x experts.
  int top_k = 0;
  bool normalise = false;      // A token's weights sum to 1.
  float* weights = nullptr;    // For each slot.
  int32_t* experts = nullptr;  // For each slot, a token's likeliest first.
};

// Orders a token's experts by logit, and equal ones by lower index. No two ranks are equal, not even those of NaNs, so
// a step that overflows still routes within bounds.
SPILLWAY_INLINE uint64_t expert_rank(float logit, int expert) {
  const uint32_t bits = bits_of(logit);
  return uint64_t{bits >> 31 != 0 ? ~bits : bits | 0x80000000U} << 32 | static_cast<uint32_t>(kMostExperts - expert);
}

SPILLWAY_INLINE int expert_of_rank(uint64_t rank) { return kMostExperts - static_cast<int>(rank & 0xffffffffU); }

// The rows of a micro-batch.
struct RowStarts {
  const int32_t* starts = nullptr;  // In device memory, with the end of the last row.
  int64_t rows = 0;
  int64_t longest = 0;
};

// Where each slot lies in a matrix that has a row a slot, sorted by expert.
struct Slots {
  const int32_t* places = nullptr;
  int top_k = 0;
  const float* weights = nullptr;  // Null is all 1.
};

// outputs = inputs * weights^T for each of a run of experts, or a derivative of that: two of the matrices give the
// third.
struct ExpertProducts {
  enum class Result : uint8_t { kOutputs, kInputGradient, kWeightGradient };

  Result result = Result::kOutputs;
  Matrix inputs;  // These two have a row a slot, sorted by expert, from expert 0 on.
  Matrix outputs;
  Matrix weights;                   // The run's matrices, one below the other.
  const int32_t* counts = nullptr;  // In device memory: each expert's slots, from expert 0 on.
  int first_expert = 0;
  bool accumulate = false;  // Into an fp32 weight gradient.
};

// What the gradient of each token's loss is multiplied by.
struct LossWeights {
  float scale = 1;
  const float* of_tokens = nullptr;  // Null is all 1.

  SPILLWAY_INLINE float of(int64_t token) const { return of_tokens != nullptr ? scale * of_tokens[token] : scale; }
};

// One rank's columns of the logits, where tensor parallelism splits the vocabulary.
struct LogitShare {
  Matrix logits;
  const int32_t* labels = nullptr;
  int32_t first = 0;  // The id of the first column.
};

// All that other ranks need to know of a row of logits.
struct LogitSummary {
  float log_sum = 0;  // Of their exponentials.
  float target = 0;   // The label's logit, or 0 if another rank has it.
};

SPILLWAY_INLINE LogitSummary join_summaries(const LogitSummary* first, int ranks, int64_t stride) {
  float largest = first->log_sum;
  for (int rank = 1; rank < ranks; ++rank) largest = fmaxf(largest, first[rank * stride].log_sum);
  float sum = 0;
  float target = 0;
  for (int rank = 0; rank < ranks; ++rank) {
    sum += expf(first[rank * stride].log_sum - largest);
    target += first[rank * stride].target;
  }
  return {largest + logf(sum), target};
}

// What a backend computes, in the order of one stream. Kernels never allocate, and sum in an order that only the shapes
// decide, except where noted.
class Kernels {
 public:
  virtual ~Kernels() = default;

  virtual void fill(std::byte* data, int64_t bytes, uint8_t value) = 0;
  virtual void copy(Matrix from, Matrix to) = 0;  // Converts, if the types differ.
  virtual void add(Matrix a, Matrix b, Matrix out) = 0;
  virtual void multiply(const Product& product) = 0;

  // sum += term, rounded stochastically. Both are contiguous; `first` is the index of their first element in its
  // tensor.
  virtual void accumulate(Matrix term, Matrix sum, RandomKey key, int64_t first) = 0;
  // Row i of the fp32 `partials` gets the sum of rows i, i + partials.rows and so on.
  virtual void partial_sums(Matrix x, Matrix partials) = 0;
  virtual void sum_partials(Matrix partials, const GradientSink& sink) = 0;

  virtual void embed(const int32_t* ids, Matrix table, Matrix out) = 0;
  // Adds to the sink's rows. `order` lists the tokens sorted by id.
  virtual void embed_backward(const int32_t* ids, const int32_t* order, Matrix out_gradient, int32_t padding_id,
                              const GradientSink& sink) = 0;

  virtual void rms_norm(const Norm& norm, Matrix out) = 0;
  virtual void rms_norm_backward(const Norm& norm, const NormGradients& gradients) = 0;
  virtual void rotate(Matrix heads, const Rotation& rotation) = 0;
  virtual void swiglu(Matrix gate_up, Matrix out) = 0;
  // The optional `out` gets swiglu's own bits. Each result may lie over the input of its shape.
  virtual void swiglu_backward(Matrix gate_up, Matrix out_gradient, Matrix gate_up_gradient, Matrix out) = 0;

  // Over whole rows, which are centred first.
  virtual void layer_norm(const Norm& norm, Matrix bias, Matrix out) = 0;
  virtual void layer_norm_backward(const Norm& norm, const NormGradients& gradients) = 0;
  virtual void gelu(Gelu kind, Matrix x, Matrix out) = 0;
  virtual void gelu_backward(Gelu kind, Matrix x, Matrix out_gradient, Matrix x_gradient) = 0;
  // out = dropped x + the optional addend. It may be x itself.
  virtual void dropout(Matrix x, const Dropout& dropout, Matrix addend, Matrix out) = 0;
  // Row i of the sink gets the sum over the micro-batch's rows of their token i.
  virtual void sum_by_position(Matrix x, const RowStarts& rows, const GradientSink& sink) = 0;

  virtual void route(const Routing& routing) = 0;
  // A stable sort of the slots by expert: each slot's place, and each expert's count.
  virtual void sort_slots(const int32_t* experts, int64_t slots, int32_t* places, std::span<int32_t> counts) = 0;
  // For each token, the number of experts times the sum over them of its probability times their slots a token in its
  // row.
  virtual void balance_losses(const Routing& routing, const RowStarts& rows, float* losses) = 0;
  // From the gradient of the weights, and that of `balance_scale` times the sum of the balance losses.
  virtual void route_backward(const Routing& routing, const RowStarts& rows, const float* weight_gradients,
                              float balance_scale, Matrix logits_gradient) = 0;
  // Waits for the stream. The result is in host memory, and valid until the next call.
  virtual std::span<const int32_t> read_counts(std::span<const int32_t> counts) = 0;
  virtual void write_counts(std::span<const int32_t> counts,
                            int32_t* out) = 0;  // From host memory, which is free again on return.
  // All at once. Returns false, having written nothing, where the backend has no such kernel for them.
  virtual bool multiply_experts(const ExpertProducts& /*products*/) { return false; }
  // Copies each token's row to its slots. The weights are not used.
  virtual void dispatch(Matrix x, const Slots& slots, Matrix sorted) = 0;
  // The weighted sum of each token's slots, plus the optional addend.
  virtual void combine(Matrix sorted, const Slots& slots, Matrix addend, Matrix out) = 0;
  // Replaces `sorted` by its gradient. `weight_gradients` is optional.
  virtual void combine_backward(Matrix sorted, const Slots& slots, Matrix out_gradient, float* weight_gradients) = 0;

  // Writes each row's loss, and replaces the logits by their weighted gradient. A negative label gives zeros.
  virtual void cross_entropy(Matrix logits, const int32_t* labels, LossWeights weights, float* losses) = 0;

  // For a split vocabulary. Ids become rows of this rank's table, or -1, which the embedding's kernels take as zeros.
  virtual void localize_ids(const int32_t* ids, int64_t tokens, int32_t first, int32_t count, int32_t* out) = 0;
  virtual void summarize_logits(const LogitShare& share, LogitSummary* out) = 0;
  // As cross_entropy, given each rank's summaries, one rank after the other.
  virtual void split_cross_entropy(const LogitShare& share, const LogitSummary* summaries, int ranks,
                                   LossWeights weights, float* losses) = 0;

  virtual void softmax(Matrix scores, const CausalBand& band, Matrix probabilities) = 0;
  // Replaces the probabilities by the gradient of the scores.
  virtual void softmax_backward(Matrix probability_gradient, Matrix probabilities) = 0;

  // These return false, having written nothing, where the backend has no fused kernel for the piece. The backward pass
  // may sum in any order.
  virtual bool fused_attention(const AttentionPiece& /*piece*/) { return false; }
  virtual bool fused_attention_backward(const AttentionPiece& /*piece*/) { return false; }

  // The sum of |x|^p, or the largest |x| for an infinite p, of a contiguous matrix. Not finite if an element is not.
  virtual void power_sum(Matrix x, double p, std::span<double> partials, double* out) = 0;
};

}  // namespace spillway

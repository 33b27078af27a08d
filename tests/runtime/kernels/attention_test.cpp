#include <algorithm>
#include <cmath>
#include <numeric>

#include "models/families/decoder.h"
#include "runtime/graph/autodiff.h"
#include "runtime/kernels/basic.h"
#include "runtime/ops/plain_attention.h"
#include "tests/support/backend_test.h"

namespace spillway::test {
namespace {

struct Case {
  std::string name;
  AttentionShape shape;
  std::vector<int32_t> lengths;
  Extent extent;
};

std::vector<int32_t> short_rows(int count) {
  std::vector<int32_t> lengths(count);
  for (int row = 0; row < count; ++row) lengths[row] = 1 + row * 5 % 7;
  return lengths;
}

// Shapes that the GPU has a fused kernel for.
std::vector<Case> usual_cases() {
  return {{"full rows", {2, 2, 64}, {256, 256}, {512, 256}},
          {"full rows, grouped", {4, 2, 128}, {256}, {512, 256}},
          {"full rows, window", {4, 1, 64, 48}, {256}, {256, 256}},
          {"packed", {2, 2, 128}, {1, 130, 17, 2, 64, 1}, {512, 256}},
          {"packed, grouped", {4, 2, 64}, {256, 1, 99, 33}, {512, 256}},
          {"packed, window", {4, 2, 128, 16}, {17, 1, 150, 16}, {400, 200}},
          {"one token", {2, 1, 64}, {1}, {256, 256}},
          {"many rows", {4, 2, 64}, short_rows(150), {768, 256}}};
}

std::vector<Case> all_cases() {
  std::vector<Case> cases = usual_cases();
  cases.push_back({"odd heads, several blocks of queries", {3, 1, 6}, {3, 531}, {600, 600}});
  cases.push_back({"a window across blocks of queries", {2, 2, 8, 100}, {300}, {300, 300}});
  cases.push_back({"a window of one", {2, 1, 16, 1}, {9, 4}, {16, 16}});
  return cases;
}

struct Reference {
  Reference(const Case& c, const Table& qkv, const Table& out_gradient)
      : out(qkv.rows, c.shape.query_width()), qkv_gradient(qkv.rows, qkv.cols) {
    int64_t start = 0;
    for (const int64_t length : c.lengths) {
      for (int head = 0; head < c.shape.heads; ++head) add_head(c.shape, qkv, out_gradient, start, length, head);
      start += length;
    }
  }

  void add_head(const AttentionShape& shape, const Table& qkv, const Table& out_gradient, int64_t start, int64_t length,
                int64_t head) {
    const int64_t size = shape.head_size;
    const int64_t q_at = head * size;
    const int64_t k_at = shape.query_width() + head / (shape.heads / shape.kv_heads) * size;
    const int64_t v_at = k_at + shape.key_width();
    const Table q = qkv.block(start, length, q_at, size);
    const Table k = qkv.block(start, length, k_at, size);
    const Table v = qkv.block(start, length, v_at, size);
    const Table d_out = out_gradient.block(start, length, q_at, size);
    const double scale = 1 / std::sqrt(shape.head_size);
    Table p = product(q, k.transposed(), scale);
    Table d_scores = product(d_out, v.transposed());
    for (int64_t i = 0; i < length; ++i) {
      double* row = &p(i, 0);
      double* d_row = &d_scores(i, 0);
      double sum = 0;
      double mean = 0;
      for (int64_t j = 0; j < length; ++j) {
        row[j] = j <= i && (shape.window == 0 || i - j < shape.window) ? std::exp(row[j]) : 0;
        sum += row[j];
        mean += row[j] * d_row[j];
      }
      for (int64_t j = 0; j < length; ++j) {
        row[j] /= sum;
        d_row[j] = row[j] * (d_row[j] - mean / sum);
      }
    }
    out.add_at(start, q_at, product(p, v));
    qkv_gradient.add_at(start, q_at, product(d_scores, k, scale));
    qkv_gradient.add_at(start, k_at, product(d_scores.transposed(), q, scale));
    qkv_gradient.add_at(start, v_at, product(p.transposed(), d_out));
  }

  Table out, qkv_gradient;
};

// The forward and the backward op, as a model gets them.
std::array<std::shared_ptr<const Op>, 2> attention_ops(const AttentionShape& shape, const GraphOptions& options) {
  DecoderConfig config{8, 8, 8, 1, shape.heads, shape.kv_heads, shape.head_size};
  config.windows = {shape.window};
  config.rope_frequencies.assign(shape.head_size / 2, 1);
  const TrainingGraph graph = differentiate(decoder_graph(config, options));
  const auto find = [](const std::vector<Node>& nodes, std::string_view name) {
    for (const Node& node : nodes) {
      if (node.op->name() == name) return node.op;
    }
    fail("the decoder has no {}", name);
  };
  return {find(graph.model.nodes(), "attention"), find(graph.backward, "attention gradient")};
}

enum class Route : uint8_t { kOp, kPlain, kFused };

// A micro-batch in buffers of the planned size, with NaN after its last token.
class Batch {
 public:
  Batch(Device& device, const Case& c, DType type, bool deterministic = false)
      : device_(device),
        case_(c),
        ops_(attention_ops(
            c.shape, {.type = type, .device = device.backend().device().abilities, .deterministic = deterministic})),
        starts_(c.lengths.size() + 1) {
    std::partial_sum(c.lengths.begin(), c.lengths.end(), starts_.begin() + 1);
    device_starts_ = device.upload(starts_);
    const auto buffer = [&](DType of, int64_t cols) {
      return device.blank(of, c.extent.tokens, cols).row_range(0, starts_.back());
    };
    qkv = buffer(type, c.shape.qkv_width());
    out = buffer(type, c.shape.query_width());
    statistics = buffer(DType::kFp32, c.shape.heads);
    out_gradient = buffer(type, out.cols);
    qkv_gradient = buffer(type, qkv.cols);
    device.kernels().of<BasicKernels>().copy(device.upload(random_table(qkv.rows, qkv.cols, type, 1, 2), type), qkv);
    device.kernels().of<BasicKernels>().copy(device.upload(random_table(out.rows, out.cols, type, 2), type),
                                             out_gradient);
  }

  void run(Route route, bool backward) {
    const Op& op = *ops_[backward ? 1 : 0];
    const int64_t bytes = route == Route::kPlain ? ops::plain_attention_workspace(case_.shape, qkv.type,
                                                                                  case_.extent.longest_row, backward)
                                                 : op.workspace_bytes({case_.extent});
    const Matrix scratch = device_.blank(DType::kBf16, 1, bytes / 2);
    const std::span workspace(scratch.data, bytes);
    if (route == Route::kOp) {
      const std::vector<Argument> arguments = {
          {qkv}, {{reinterpret_cast<std::byte*>(device_starts_)}}, {out}, {statistics}, {out_gradient}, {qkv_gradient}};
      op.run(
          {device_.kernels(), device_.stream().cuda_stream(), {case_.extent, qkv.rows, starts_}, arguments, workspace});
    }
    for (size_t first = 0; route != Route::kOp && first < case_.lengths.size(); first += kMostRowsAPiece) {
      const AttentionPiece rows = piece(first, workspace);
      if (route == Route::kPlain) {
        (backward ? ops::plain_attention_backward : ops::plain_attention)(device_.kernels(), rows, {});
      } else {
        auto& fused = device_.kernels().of<CudnnAttention>();
        backward ? fused.backward(rows) : fused.forward(rows);
      }
    }
    device_.download(scratch.columns(0, 1));  // Throws if the workspace was overrun.
  }

  Matrix qkv, out, statistics, out_gradient, qkv_gradient;

 private:
  AttentionPiece piece(size_t first, std::span<std::byte> workspace) const {
    const auto starts =
        std::span(starts_).subspan(first, std::min<size_t>(kMostRowsAPiece + 1, starts_.size() - first));
    const auto rows = [&](Matrix all) { return all.row_range(starts.front(), starts.back() - starts.front()); };
    return {case_.shape, starts,    device_starts_ + first, case_.extent.longest_row, case_.extent.tokens,
            rows(qkv),   rows(out), rows(statistics),       rows(out_gradient),       rows(qkv_gradient),
            workspace};
  }

  Device& device_;
  const Case& case_;
  std::array<std::shared_ptr<const Op>, 2> ops_;
  std::vector<int32_t> starts_;
  int32_t* device_starts_;
};

void check(Device& device, const Case& c, DType type, Route route) {
  SCOPED_TRACE(fmt::format("{}, {}", c.name, name_of(type)));
  Batch batch(device, c, type);
  batch.run(route, false);
  batch.run(route, true);
  const Reference expected(c, device.download(batch.qkv), device.download(batch.out_gradient));
  // Probabilities and their gradients are rounded to the working type on the way.
  const double unit = type == DType::kFp32 ? 16 * roundoff(type) : roundoff(type);
  const Table out = device.download(batch.out);
  const Table gradient = device.download(batch.qkv_gradient);
  EXPECT_EQ(mismatch(out, expected.out, {unit, unit}), "");
  EXPECT_EQ(mismatch(gradient, expected.qkv_gradient, {unit, 2 * unit}), "");
  EXPECT_LT(relative_distance(out, expected.out), unit);
  EXPECT_LT(relative_distance(gradient, expected.qkv_gradient), 1.5 * unit);
  device.download(batch.statistics);
  device.release();
}

class Attention : public BackendTest {};
ON_EACH_BACKEND(Attention);

TEST_P(Attention, PlainKernelsMatchTheReference) {
  for (const Case& c : all_cases()) {
    for (const DType type : kTypes) check(device(), c, type, Route::kPlain);
  }
}

TEST_P(Attention, TheOpMatchesTheReference) {
  for (const Case& c : all_cases()) check(device(), c, DType::kBf16, Route::kOp);
}

TEST_P(Attention, TheOpCutsALongMicroBatchIntoPieces) {
  check(device(), {"long", {1, 1, 64}, std::vector<int32_t>(43, 200), {43 * 200, 200}}, DType::kBf16, Route::kOp);
}

TEST_P(Attention, ADeterministicBackendRepeatsItsBits) {
  Device deterministic(GetParam(), true);
  const Case c = usual_cases()[4];
  std::vector<Table> gradients;
  for (int round = 0; round < 3; ++round) {
    Batch batch(deterministic, c, DType::kBf16, true);
    batch.run(Route::kOp, false);
    batch.run(Route::kOp, true);
    gradients.push_back(deterministic.download(batch.qkv_gradient));
    EXPECT_EQ(mismatch(gradients.back(), gradients.front()), "");
  }
}

class FusedKernels : public BackendTest {};
ON_BACKENDS(FusedKernels, "cuda");

TEST_P(FusedKernels, TakesTheUsualShapesInThePlannedWorkspaceInBf16) {
  for (const Case& c : usual_cases()) check(device(), c, DType::kBf16, Route::kFused);
}

TEST_P(FusedKernels, TakesTheUsualShapesInThePlannedWorkspaceInFp16) {
  for (const Case& c : usual_cases()) check(device(), c, DType::kFp16, Route::kFused);
}

// The plain kernels' workspace is larger than the fused kernels' at small sizes, and would hide a shortfall.
TEST_P(FusedKernels, TakesFullSizeLayersInThePlannedWorkspace) {
  for (const int kv_heads : {32, 8}) {
    for (const auto& lengths : {std::vector<int32_t>(4, 2048), {2048, 1, 1000, 1047, 2000, 2048}}) {
      SCOPED_TRACE(fmt::format("{} key heads, {} rows", kv_heads, lengths.size()));
      const Case c{"", {32, kv_heads, 128}, lengths, {8192, 2048}};
      Batch batch(device(), c, DType::kBf16);
      std::vector<Table> gradients;
      for (const Route route : {Route::kFused, Route::kPlain}) {
        batch.run(route, false);
        batch.run(route, true);
        gradients.push_back(device().download(batch.qkv_gradient));
      }
      EXPECT_LT(relative_distance(gradients[0], gradients[1]), 2 * roundoff(DType::kBf16));
      device().release();
    }
  }
}

}  // namespace
}  // namespace spillway::test

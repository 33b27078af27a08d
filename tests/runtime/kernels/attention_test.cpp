#include <algorithm>
#include <cmath>
#include <functional>
#include <numeric>
#include <optional>

#include "runtime/graph/autodiff.h"
#include "runtime/kernels/attention.h"
#include "runtime/kernels/basic.h"
#include "runtime/ops/attention_path.h"
#include "runtime/ops/ops.h"
#include "tests/support/backend_test.h"
#include "tests/support/decoder.h"

namespace spillway::test {
namespace {

struct Case {
  std::string name;
  AttentionShape shape;
  std::vector<int32_t> lengths;
  Extent extent;
  bool sinks = false;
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
          {"many rows", {4, 2, 64}, short_rows(150), {768, 256}},
          {"a scale of its own", {2, 1, 64, 0, true, 0.07F}, {130, 17}, {256, 256}},
          {"sinks, full rows", {4, 2, 64}, {256, 256}, {512, 256}, true},
          {"sinks, packed, window", {8, 1, 64, 16}, {17, 1, 150, 16}, {400, 200}, true},
          {"sinks, many rows", {4, 2, 64}, short_rows(150), {768, 256}, true}};
}

std::vector<Case> all_cases() {
  std::vector<Case> cases = usual_cases();
  cases.push_back({"not causal", {2, 2, 64, 0, false}, {131, 1, 64, 7}, {256, 200}});
  cases.push_back({"odd heads, several blocks of queries", {3, 1, 6}, {3, 531}, {600, 600}});
  cases.push_back({"a window across blocks of queries", {2, 2, 8, 100}, {300}, {300, 300}});
  cases.push_back({"a window of one", {2, 1, 16, 1}, {9, 4}, {16, 16}});
  cases.push_back({"sinks, several blocks of queries", {6, 3, 6}, {3, 300}, {400, 400}, true});
  return cases;
}

struct Reference {
  Reference(const Case& c, const Table& qkv, const Table& out_gradient, Table given_sinks)
      : sinks(std::move(given_sinks)),
        out(qkv.rows, c.shape.query_width()),
        qkv_gradient(qkv.rows, qkv.cols),
        sinks_gradient(1, c.shape.heads),
        sinks_spread(1, c.shape.heads) {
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
    const double scale = shape.scale != 0 ? shape.scale : 1 / std::sqrt(shape.head_size);
    const double of_sink = sinks.rows > 0 ? std::exp(sinks(0, head)) : 0;
    Table p = product(q, k.transposed(), scale);
    Table d_scores = product(d_out, v.transposed());
    for (int64_t i = 0; i < length; ++i) {
      double* row = &p(i, 0);
      double* d_row = &d_scores(i, 0);
      double sum = of_sink;
      double mean = 0;
      for (int64_t j = 0; j < length; ++j) {
        row[j] = (j <= i || !shape.causal) && (shape.window == 0 || i - j < shape.window) ? std::exp(row[j]) : 0;
        sum += row[j];
        mean += row[j] * d_row[j];
      }
      const double term = -of_sink / sum * mean / sum;
      sinks_gradient(0, head) += term;
      sinks_spread(0, head) = std::hypot(sinks_spread(0, head), term);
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

  Table sinks, out, qkv_gradient, sinks_gradient;
  Table sinks_spread;  // Of the terms, which mostly cancel, and whose errors do not.
};

// The forward and the backward op, as a model gets them.
std::array<std::shared_ptr<const Op>, 2> attention_ops(const Case& c, const GraphOptions& options) {
  const AttentionShape& shape = c.shape;
  Graph model(options);
  const ValueId table = model.parameter({"table", {8, shape.qkv_width()}}, {});
  const ValueId sinks = c.sinks ? model.parameter({"sinks", {shape.heads}}, {}) : kNoValue;
  const ValueId out = ops::attention(model, ops::embedding(model, table), shape, {}, sinks);
  ops::head_loss(model, out, model.parameter({"head", {8, shape.query_width()}}, {}));
  const TrainingGraph graph = differentiate(std::move(model));
  const auto find = [](const std::vector<Node>& nodes, std::string_view name) {
    for (const Node& node : nodes) {
      if (node.op->name() == name) return node.op;
    }
    fail("the model has no {}", name);
  };
  return {find(graph.model.nodes(), "attention"), find(graph.backward, "attention gradient")};
}

enum class Route : uint8_t { kOp, kPlain, kPortable, kHopper, kCudnn };  // kOp is the device's own choice.

// A micro-batch in buffers of the planned size, with NaN after its last token.
class Batch {
 public:
  Batch(Device& device, const Case& c, DType type) : device_(device), case_(c), starts_(c.lengths.size() + 1) {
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
    if (c.sinks) {
      sinks = device.upload(random_table(1, c.shape.heads, type, 3, 4), type);
      sinks_gradient = device.blank(DType::kFp32, 1, c.shape.heads);
    }
    device.kernels().of<BasicKernels>().copy(device.upload(random_table(qkv.rows, qkv.cols, type, 1, 2), type), qkv);
    device.kernels().of<BasicKernels>().copy(device.upload(random_table(out.rows, out.cols, type, 2), type),
                                             out_gradient);
  }

  void run(Route route, bool backward, bool deterministic = false) {
    Abilities abilities = device_.backend().device().abilities;
    if (route == Route::kPlain) abilities = {};
    if (route == Route::kPortable) abilities = usual_abilities(80);
    if (route == Route::kHopper) abilities = {.compute_capability = 90};
    if (route == Route::kCudnn) abilities = usual_abilities(100);
    const auto ops = attention_ops(
        case_, {.type = qkv.type, .is_frozen = is_frozen, .device = abilities, .deterministic = deterministic});
    const Op& op = *ops[backward ? 1 : 0];
    const int64_t bytes = op.workspace_bytes({case_.extent});
    const Matrix scratch = device_.blank(DType::kBf16, 1, std::max<int64_t>(1, bytes / 2));
    const std::vector<Argument> arguments = {{qkv},          {{reinterpret_cast<std::byte*>(device_starts_)}},
                                             {sinks},        {out},
                                             {statistics},   {out_gradient},
                                             {qkv_gradient}, {sinks_gradient}};
    op.run({device_.kernels(),
            device_.stream().cuda_stream(),
            {case_.extent, qkv.rows, starts_},
            arguments,
            std::span(scratch.data, bytes)});
    device_.download(scratch.columns(0, 1));  // Throws if the workspace was overrun.
  }

  Matrix qkv, out, statistics, out_gradient, qkv_gradient, sinks, sinks_gradient;
  std::function<bool(const std::string&)> is_frozen;

 private:
  Device& device_;
  const Case& case_;
  std::vector<int32_t> starts_;
  int32_t* device_starts_;
};

void check(Device& device, const Case& c, DType type, Route route) {
  SCOPED_TRACE(fmt::format("{}, {}", c.name, name_of(type)));
  Batch batch(device, c, type);
  batch.run(route, false);
  batch.run(route, true);
  const Reference expected(c, device.download(batch.qkv), device.download(batch.out_gradient),
                           c.sinks ? device.download(batch.sinks) : Table(0, 0));
  // Probabilities and their gradients are rounded to the working type on the way.
  const double unit = type == DType::kFp32 ? 16 * roundoff(type) : roundoff(type);
  const Table out = device.download(batch.out);
  const Table gradient = device.download(batch.qkv_gradient);
  EXPECT_EQ(mismatch(out, expected.out, {unit, unit}), "");
  EXPECT_EQ(mismatch(gradient, expected.qkv_gradient, {unit, 2 * unit}), "");
  EXPECT_LT(relative_distance(out, expected.out), unit);
  EXPECT_LT(relative_distance(gradient, expected.qkv_gradient), 1.5 * unit);
  for (int64_t head = 0; head < batch.sinks.cols; ++head) {
    EXPECT_NEAR(device.download(batch.sinks_gradient)(0, head), expected.sinks_gradient(0, head),
                4 * unit * expected.sinks_spread(0, head));
  }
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

TEST_P(Attention, SinksTrainWithoutTheRestAndTheRestWithoutThem) {
  const Case c{"", {4, 2, 64}, {70, 9}, {128, 128}, true};
  const auto run = [&](Batch& batch, const std::string& frozen) {
    batch.is_frozen = [frozen](const std::string& name) { return name == frozen; };
    batch.run(Route::kOp, false, true);
    batch.run(Route::kOp, true, true);
  };
  Batch both(device(), c, DType::kBf16);
  run(both, "");
  Batch only_sinks(device(), c, DType::kBf16);
  only_sinks.qkv_gradient = {};
  run(only_sinks, "table");
  EXPECT_EQ(mismatch(device().download(only_sinks.sinks_gradient), device().download(both.sinks_gradient)), "");
  Batch only_rest(device(), c, DType::kBf16);
  only_rest.sinks_gradient = {};
  run(only_rest, "sinks");
  EXPECT_EQ(mismatch(device().download(only_rest.qkv_gradient), device().download(both.qkv_gradient)), "");
}

TEST_P(Attention, ADeterministicBackendRepeatsItsBits) {
  Device deterministic(GetParam(), true);
  const Case c = usual_cases()[4];
  std::vector<Table> gradients;
  for (int round = 0; round < 3; ++round) {
    Batch batch(deterministic, c, DType::kBf16);
    batch.run(Route::kOp, false, true);
    batch.run(Route::kOp, true, true);
    gradients.push_back(deterministic.download(batch.qkv_gradient));
    EXPECT_EQ(mismatch(gradients.back(), gradients.front()), "");
  }
}

class FusedKernels : public BackendTest {};
ON_BACKENDS(FusedKernels, "cuda");

TEST_P(FusedKernels, TakesTheUsualShapesInThePlannedWorkspaceInBf16) {
  for (const Case& c : usual_cases()) check(device(), c, DType::kBf16, Route::kOp);
}

TEST_P(FusedKernels, TakesTheUsualShapesInThePlannedWorkspaceInFp16) {
  for (const Case& c : usual_cases()) check(device(), c, DType::kFp16, Route::kOp);
}

TEST_P(FusedKernels, CudnnAloneTakesTheUsualShapes) {
  if (ops::choose_attention(gpu_abilities(), false, {2, 2, 64}, DType::kBf16).path != ops::AttentionPath::kCudnn) {
    GTEST_SKIP() << "this GPU does not use cuDNN";
  }
  for (const Case& c : usual_cases()) check(device(), c, DType::kBf16, Route::kCudnn);
}

std::vector<Case> cases_with_heads_of(int size) {
  const std::string name = fmt::format("heads of {}", size);
  return {{name, {6, 2, size}, {129, 1, 64, 33}, {256, 200}},
          {name + ", window, sinks", {2, 1, size, 70}, {300, 69, 71}, {512, 300}, true},
          {name + ", not causal", {2, 2, size, 0, false}, {131, 1, 64, 7}, {256, 200}}};
}

// Spillway's own kernels, which share their algorithm.
class OwnKernels : public ::testing::TestWithParam<Route> {
 protected:
  void SetUp() override {
    if (!why_no_gpu().empty()) GTEST_SKIP() << why_no_gpu();
    if (GetParam() == Route::kHopper && gpu_abilities().generation() != 9) GTEST_SKIP() << "this is no Hopper GPU";
    device_.emplace("cuda");
  }

  void check_all(const std::vector<Case>& cases) {
    for (const Case& c : cases) {
      for (const DType type : {DType::kBf16, DType::kFp16}) check(*device_, c, type, GetParam());
    }
  }

  std::optional<Device> device_;
};

INSTANTIATE_TEST_SUITE_P(On, OwnKernels, ::testing::Values(Route::kPortable, Route::kHopper),
                         [](const auto& test) { return test.param == Route::kHopper ? "cuda_hopper" : "cuda"; });

TEST_P(OwnKernels, TakeTheUsualShapes) { check_all(usual_cases()); }

TEST_P(OwnKernels, TakeEveryHeadSizeAndMask) {
  for (const int size : {8, 32, 64, 80, 96, 128, 136, 256, 264, 512}) {
    if (GetParam() == Route::kPortable || HopperAttention::takes(size)) check_all(cases_with_heads_of(size));
  }
  check_all({{"a window of one", {2, 1, 64, 1}, {9, 140}, {160, 160}}});
}

TEST_P(OwnKernels, TakeRowsOfEveryLength) {
  std::vector<int32_t> every_length(130);
  std::iota(every_length.begin(), every_length.end(), 1);
  check_all({{"every length", {1, 1, 128}, every_length, {8704, 130}},
             {"long rows", {1, 1, 64}, {2048, 1, 1023, 2, 513}, {4096, 2048}}});
}

TEST_P(OwnKernels, GiveARowTheSameBitsWhateverFollowsIt) {
  for (const int size : {128, 256, 512}) {
    std::vector<Table> gradients;
    for (const auto& lengths : {std::vector<int32_t>{333}, {333, 700, 5}}) {
      const Case c{"", {4, 2, size}, lengths, {2048, 1024}};
      Batch batch(*device_, c, DType::kBf16);
      batch.run(GetParam(), false);
      batch.run(GetParam(), true);
      gradients.push_back(device_->download(batch.qkv_gradient).block(0, 333, 0, c.shape.qkv_width()));
    }
    EXPECT_EQ(mismatch(gradients[1], gradients[0]), "") << size;
  }
}

// The reference would take minutes at these sizes, so the plain kernels stand in for it.
void check_against_plain(Device& device, const Case& c, std::initializer_list<Route> routes) {
  SCOPED_TRACE(fmt::format("{}, {} rows", c.name, c.lengths.size()));
  Batch batch(device, c, DType::kBf16);
  const auto results_of = [&](Route route) {
    device.kernels().of<BasicKernels>().fill(batch.qkv_gradient.data, batch.qkv_gradient.bytes(), 0xff);
    batch.run(route, false);
    batch.run(route, true);
    return std::pair(device.download(batch.qkv_gradient),
                     c.sinks ? device.download(batch.sinks_gradient) : Table(1, 1, 1));
  };
  const auto expected = results_of(Route::kPlain);
  for (const Route route : routes) {
    const auto actual = results_of(route);
    EXPECT_LT(relative_distance(actual.first, expected.first), 2 * roundoff(DType::kBf16)) << static_cast<int>(route);
    EXPECT_LT(relative_distance(actual.second, expected.second), 2 * roundoff(DType::kBf16)) << static_cast<int>(route);
  }
  device.release();
}

TEST_P(FusedKernels, TakesTheLayersOfRealModels) {
  const std::vector<int32_t> lengths = {1610, 1, 430, 70, 611};
  for (const Case& c : {Case{"gpt-oss", {64, 8, 64, 128}, lengths, {4096, 2048}, true},
                        Case{"Gemma 3", {16, 8, 256, 1024}, lengths, {4096, 2048}},
                        Case{"Qwen3.5", {16, 2, 256}, lengths, {4096, 2048}},
                        Case{"Gemma 4", {8, 1, 512, 0, true, 0.05F}, lengths, {4096, 2048}}}) {
    check_against_plain(device(), c, {Route::kOp, Route::kPortable});
  }
}

TEST_P(FusedKernels, CudnnTakesALongRowsHeadsInParts) {
  constexpr AttentionShape kShape{16, 4, 128};
  constexpr Extent kLong{65536, 65536};
  if (ops::choose_attention(gpu_abilities(), false, kShape, DType::kBf16).path != ops::AttentionPath::kCudnn) {
    GTEST_SKIP() << "this GPU does not use cuDNN";
  }
  ASSERT_EQ(CudnnAttention::parts(kShape, kLong.longest_row), 2);
  check_against_plain(device(), {"packed", kShape, {2500, 1, 700}, kLong, true}, {Route::kCudnn});
  check_against_plain(device(), {"on either side of the choice", {4, 2, 128}, {9000, 3000, 9}, {12288, 9216}},
                      {Route::kOp});
}

TEST_P(FusedKernels, TakesFullSizeLayersInThePlannedWorkspace) {
  for (const int kv_heads : {32, 8}) {
    for (const auto& lengths : {std::vector<int32_t>(4, 2048), {2048, 1, 1000, 1047, 2000, 2048}}) {
      const Case c{fmt::format("{} key heads", kv_heads), {32, kv_heads, 128}, lengths, {8192, 2048}};
      check_against_plain(device(), c, {Route::kOp, Route::kPortable});
    }
  }
}

}  // namespace
}  // namespace spillway::test

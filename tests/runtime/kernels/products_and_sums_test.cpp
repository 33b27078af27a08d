// What every backend's products and sums must compute.

#include <sys/mman.h>

#include <algorithm>
#include <cmath>
#include <numeric>

#include "runtime/kernels/basic.h"
#include "runtime/kernels/embedding.h"
#include "runtime/kernels/loss.h"
#include "runtime/kernels/product.h"
#include "runtime/kernels/sums.h"
#include "tests/support/backend_test.h"
#include "tests/support/files.h"

namespace spillway::test {
namespace {

class Products : public BackendTest {};
ON_EACH_BACKEND(Products);

TEST_P(Products, EveryTranspositionIntoEitherType) {
  for (const auto& size : {std::array<int64_t, 3>{1, 1, 1}, {5, 37, 19}, {64, 96, 32}, {260, 264, 272}}) {
    const int64_t rows = size[0], cols = size[1], depth = size[2];
    for_each_view([&](DType type, View view) {
      const Table a = random_table(rows, depth, type, 1);
      const Table b = random_table(depth, cols, type, 2);
      const Table expected = product(a, b, 0.75);
      for (int variant = 0; variant < 8; ++variant) {
        const bool turn_a = (variant & 1) != 0;
        const bool turn_b = (variant & 2) != 0;
        const Matrix out = device().blank((variant & 4) != 0 ? DType::kFp32 : type, rows, cols, view);
        kernels().of<ProductKernels>().multiply({device().upload(turn_a ? a.transposed() : a, type, view),
                                                 device().upload(turn_b ? b.transposed() : b, type, view), out, turn_a,
                                                 turn_b, 0.75F});
        EXPECT_EQ(mismatch(device().download(out), expected, rounded(out.type)), "") << "variant " << variant;
      }
    });
  }
}

TEST_P(Products, AddendAndBias) {
  enum Addend : uint8_t { kNone, kApart, kInPlace };
  for (const int64_t cols : {37, 264}) {
    for_each_view([&](DType type, View view) {
      const Table a = random_table(19, 48, type, 1);
      const Table b = random_table(cols, 48, type, 2);
      const Table bias = random_table(1, cols, type, 3);
      const Table addend = random_table(19, cols, type, 4);
      for (const auto& [where, biased, out_type] :
           {std::tuple(kNone, true, type), std::tuple(kApart, false, type), std::tuple(kApart, true, type),
            std::tuple(kInPlace, false, type), std::tuple(kInPlace, false, DType::kFp32)}) {
        Product call{.a = device().upload(a, type, view), .b = device().upload(b, type), .transpose_b = true};
        Table expected = product(a, b.transposed());
        if (where != kNone) {
          call.addend = device().upload(addend, out_type, where == kApart ? View::kCompact : view);
          expected.add_at(0, 0, addend);
        }
        if (biased) {
          call.bias = device().upload(bias, type);
          expected.add_at(0, 0, product(Table(19, 1, 1), bias));
        }
        call.out = where == kInPlace ? call.addend : device().blank(out_type, 19, cols, view);
        kernels().of<ProductKernels>().multiply(call);
        Tolerance tolerance = rounded(out_type);
        // Some of cuBLASLt's kernels round the product before they add to it, as a separate addition would.
        if (on_gpu()) tolerance.of_largest += roundoff(out_type);
        EXPECT_EQ(mismatch(device().download(call.out), expected, tolerance), "")
            << "addend " << int{where} << ", bias " << biased;
      }
    });
  }
}

// As in attention, the items of a batch stand side by side.
TEST_P(Products, BatchesOfInterleavedHeads) {
  for (const int64_t size : {6, 16}) {
    for_each_view([&](DType type, View view) {
      const Table a = random_table(9, 3 * size, type, 1);
      const Table b = random_table(9, 3 * size, type, 2);
      Table expected = random_table(size, 3 * size, DType::kFp32, 3);
      const Matrix sums = device().upload(expected, DType::kFp32, view);
      for (int64_t first = 0; first < a.cols; first += size) {
        expected.add_at(0, first, product(a.block(0, 9, first, size).transposed(), b.block(0, 9, first, size), 0.5));
      }
      kernels().of<ProductKernels>().multiply({.a = device().upload(a, type, view).columns(0, size),
                                               .b = device().upload(b, type, view).columns(0, size),
                                               .out = sums.columns(0, size),
                                               .transpose_a = true,
                                               .scale = 0.5F,
                                               .addend = sums.columns(0, size),
                                               .batch = 3,
                                               .a_step = size,
                                               .b_step = size,
                                               .out_step = size});
      EXPECT_EQ(mismatch(device().download(sums), expected, rounded(DType::kFp32)), "");
    });
  }
}

class GpuOnly : public BackendTest {};
ON_BACKENDS(GpuOnly, "cuda");

// Large products try several kernels in turn before they settle on one, and rows of nearby counts share the choice.
TEST_P(GpuOnly, EveryKernelThatALargeProductTriesIsRight) {
  const Table a = random_table(2560, 2048, DType::kBf16, 1);
  const Table b = random_table(2304, 2048, DType::kBf16, 2);
  const Table expected = product(a.block(2490, 8, 0, 2048), b.transposed());
  const Matrix left = device().upload(a, DType::kBf16);
  const Matrix right = device().upload(b, DType::kBf16);
  const Matrix out = device().blank(DType::kBf16, 2560, 2304);
  for (int64_t rows = 2560; rows > 2520; --rows) {
    kernels().of<BasicKernels>().fill(out.data, out.bytes(), 0xff);
    kernels().of<ProductKernels>().multiply(
        {.a = left.row_range(0, rows), .b = right, .out = out.row_range(0, rows), .transpose_b = true});
    ASSERT_EQ(mismatch(device().download(out.row_range(2490, 8)), expected, {0x1p-8, 2e-5}), "") << rows << " rows";
  }
}

TEST_P(GpuOnly, ALaterRunTakesTheKernelThatWasChosen) {
  const ScratchFolder cache;
  const Matrix a = device().upload(random_table(2560, 2048, DType::kBf16, 1), DType::kBf16);
  const Matrix out = device().blank(DType::kBf16, 2560, 2560);
  const auto run = [&](bool deterministic) {
    const auto kernels = make_cuda_backend(deterministic, cache.path())->make_kernels(device().stream());
    for (int i = 0; i < 40; ++i) {
      kernels->of<ProductKernels>().multiply({.a = a, .b = a, .out = out, .transpose_b = true});
      device().stream().synchronize();
    }
  };
  run(true);
  EXPECT_TRUE(std::filesystem::is_empty(cache.path()));
  run(false);
  const std::filesystem::path file = *std::filesystem::directory_iterator(cache / "products");
  // A run that measured again would write the file anew, without the mark.
  const std::string marked = read_file(file) + "  ";
  write_file(file, marked);
  run(false);
  EXPECT_EQ(read_file(file), marked);
}

// On the CPU the rows lie far apart in memory that is mapped only where it is touched.
TEST_P(Products, TheLastLogitsBeyondTwoToThe31AreRight) {
  constexpr int64_t kVocabulary = 131072;
  Matrix logits{nullptr, DType::kBf16, on_gpu() ? 16400 : 4, kVocabulary, on_gpu() ? kVocabulary : int64_t{1} << 30};
  const int64_t bytes = logits.bytes();
  MemoryHold memory;
  if (on_gpu()) {
    if (device().backend().device().usable_bytes < 2 * bytes) GTEST_SKIP() << "the GPU is too small";
    memory = device().backend().allocate(bytes);
  } else {
    void* pages = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (pages == MAP_FAILED) GTEST_SKIP() << "the system does not map 8 GiB";
    memory = {static_cast<std::byte*>(pages), [bytes](std::byte* data) { munmap(data, bytes); }};
  }
  logits.data = memory.get();
  const int64_t last = logits.rows - 1;
  ASSERT_GT(last * logits.stride, INT32_MAX);
  const auto last_row = [&] {
    const Matrix row = device().blank(DType::kBf16, 1, kVocabulary);
    device().copy(row.data, logits.row_range(last, 1).data, row.bytes());
    return device().download(row);
  };

  const Table x = random_table(logits.rows, 16, DType::kBf16, 1);
  const Table head = random_table(kVocabulary, 16, DType::kBf16, 2);
  kernels().of<ProductKernels>().multiply(
      {device().upload(x, DType::kBf16), device().upload(head, DType::kBf16), logits, false, true});
  Table row = last_row();
  EXPECT_EQ(mismatch(row, product(x.block(last, 1, 0, 16), head.transposed()), rounded(DType::kBf16)), "");

  const Matrix looked_up = device().blank(DType::kBf16, 1, kVocabulary);
  kernels().of<EmbeddingKernels>().embed(device().upload(std::vector{static_cast<int32_t>(last)}), logits, looked_up);
  EXPECT_EQ(mismatch(device().download(looked_up), row), "");

  double sum = 0;
  for (const double logit : row.values) sum += std::exp(logit);
  const double loss = std::log(sum) - row(0, 7);
  for (double& logit : row.values) logit = std::exp(logit) / sum;
  row(0, 7) -= 1;
  const Matrix losses = device().blank(DType::kFp32, logits.rows, 1);
  kernels().of<LossKernels>().cross_entropy({logits, device().upload(std::vector<int32_t>(logits.rows, 7))}, {},
                                            losses.row<float>(0));
  EXPECT_NEAR(device().download(losses)(last, 0), loss, 1e-4);
  EXPECT_EQ(mismatch(last_row(), row, {roundoff(DType::kBf16) + 1e-5}), "");
}

class Sums : public BackendTest {};
ON_EACH_BACKEND(Sums);

TEST_P(Sums, AccumulateRoundsByTheIndexInTheTensor) {
  for (const DType type : kTypes) {
    for (const int64_t width : {37, 576}) {
      Table expected = random_table(6, width, type, 1);
      const Matrix whole = device().upload(expected, type);
      const Matrix in_parts = device().upload(expected, type);
      const Matrix term = device().upload(random_table(6, width, type, 2, 0.01), type);
      expected.add_at(0, 0, device().download(term));
      kernels().of<SumKernels>().accumulate(term, whole, {7}, 0);
      for (const int64_t row : {3, 0}) {
        kernels().of<SumKernels>().accumulate(term.row_range(row, 3), in_parts.row_range(row, 3), {7}, row * width);
      }
      EXPECT_EQ(mismatch(device().download(whole), expected, rounded(type, 2)), "");
      EXPECT_EQ(mismatch(device().download(in_parts), device().download(whole)), "");
    }
  }
}

TEST_P(Sums, TermsBelowTheLastPlaceStillCountInTheMean) {
  for (const DType type : {DType::kBf16, DType::kFp16}) {
    const Matrix sum = device().upload(Table(64, 256, 1), type);
    const Matrix term = device().upload(Table(64, 256, roundoff(type) / 8), type);
    for (uint64_t round = 0; round < 64; ++round)
      kernels().of<SumKernels>().accumulate(term, sum, RandomKey{1}.with(round), 0);
    const Table sums = device().download(sum);
    const double mean = std::reduce(sums.values.begin(), sums.values.end()) / (64 * 256);
    EXPECT_NEAR((mean - 1) / roundoff(type), 8, 0.15);  // Five standard errors.
  }
}

TEST_P(Sums, ColumnsAreSummedThroughPartials) {
  for (const auto& size : {std::array<int64_t, 3>{3, 37, 8}, {100, 576, 40}, {50, 2056, 1}}) {
    const int64_t rows = size[0], width = size[1], lanes = size[2];
    for_each_view([&](DType type, View view) {
      const Table x = random_table(rows, width, type, 1);
      Table expected(lanes, width);
      for (int64_t row = 0; row < rows; ++row) expected.add_at(row % lanes, 0, x.block(row, 1, 0, width));
      const Matrix partials = device().blank(DType::kFp32, lanes, width);
      kernels().of<SumKernels>().partial_sums(device().upload(x, type, view), partials);
      EXPECT_EQ(mismatch(device().download(partials), expected, rounded(DType::kFp32)), "");

      Table total = product(Table(1, rows, 1), x);
      const Matrix out = device().blank(type, 1, width, view);
      kernels().of<SumKernels>().sum_partials(partials, {out});
      EXPECT_EQ(mismatch(device().download(out), total, rounded(type)), "");
      total.add_at(0, 0, device().download(out));
      kernels().of<SumKernels>().sum_partials(partials, {out, true, {5}});
      EXPECT_EQ(mismatch(device().download(out), total, rounded(type, 2)), "");
    });
  }
}

TEST_P(Sums, EmbeddingGradientSumsRepeatsAndSkipsThePadding) {
  const std::vector<int32_t> ids = {4, 9, 4, 2, 0, 4, 9, 2};
  const std::vector<int32_t> order = {4, 3, 7, 0, 2, 5, 1, 6};
  for (const int64_t width : {37, 576, 2056}) {
    for_each_view([&](DType type, View view) {
      for (const DType sum_type : {type, DType::kFp32}) {
        const Table dy = random_table(8, width, type, 1);
        Table expected = random_table(10, width, sum_type, 2);
        const Matrix sums = device().upload(expected, sum_type);
        for (int64_t row = 0; row < 8; ++row) {
          if (ids[row] != 2) expected.add_at(ids[row], 0, dy.block(row, 1, 0, width));
        }
        kernels().of<EmbeddingKernels>().embed_backward(device().upload(ids), device().upload(order),
                                                        device().upload(dy, type, view), 2, {sums, true, {3}});
        EXPECT_EQ(mismatch(device().download(sums), expected, rounded(sum_type, 2)), "");
      }
    });
  }
}

double power_sum(Device& device, const Table& x, DType type, double p) {
  double* partials = device.upload(std::vector<double>(17, NAN));
  device.kernels().of<SumKernels>().power_sum(device.upload(x, type), p, {partials, 16}, partials + 16);
  return device.download(partials + 16, 1)[0];
}

TEST_P(Sums, PowerSums) {
  for (const DType type : kTypes) {
    for (const int64_t width : {1, 37, 576, 40001, 40008}) {
      const Table x = random_table(3, width, type, 1, 5);
      std::array<double, 4> expected{};
      for (const double value : x.values) {
        for (int p = 1; p <= 3; ++p) expected[p] += std::pow(std::abs(value), p);
        expected[0] = std::max(expected[0], std::abs(value));
      }
      for (int p = 1; p <= 3; ++p) EXPECT_NEAR(power_sum(device(), x, type, p) / expected[p], 1, 1e-6) << p;
      EXPECT_EQ(power_sum(device(), x, type, INFINITY), expected[0]);
    }
  }
}

TEST_P(Sums, APowerSumIsNotFiniteIfAnyElementIsNot) {
  for (const DType type : kTypes) {
    for (const double bad : {NAN, INFINITY, -INFINITY}) {
      for (const int64_t where : {0, 20001, 40007}) {
        Table x = random_table(1, 40008, type, 1);
        x(0, where) = bad;
        for (const double p : {2.0F, 3.0F, INFINITY}) {
          EXPECT_FALSE(std::isfinite(power_sum(device(), x, type, p))) << bad << " at " << where << ", p " << p;
        }
      }
    }
  }
}

}  // namespace
}  // namespace spillway::test

#include <cblas.h>

#include <algorithm>
#include <array>
#include <vector>

#include "runtime/host/parallel.h"
#include "runtime/kernels/fp8_matrix.h"
#include "runtime/kernels/product.h"

namespace spillway {
namespace {

constexpr int64_t kTile = 256;
using Tile = std::array<float, kTile * kTile>;

struct Operand {
  const float* data;
  int stride;
};

// The block as fp32: where it lies, or widened into `scratch`.
Operand as_fp32(Matrix block, Tile& scratch) {
  if (block.type == DType::kFp32) return {block.row<float>(0), static_cast<int>(block.stride)};
  for (int64_t row = 0; row < block.rows; ++row) {
    convert(block.row_range(row, 1).data, block.type, &scratch[row * kTile], DType::kFp32, block.cols);
  }
  return {scratch.data(), kTile};
}

Matrix block_of(Matrix matrix, int64_t step, bool transposed, int64_t row, int64_t rows, int64_t col, int64_t cols) {
  matrix = matrix.columns(step, matrix.cols);
  return transposed ? matrix.row_range(col, cols).columns(row, rows) : matrix.row_range(row, rows).columns(col, cols);
}

void add_row(Matrix row, float* sums) {
  with_type(row.type, [&]<class T>(T) {
    for (int64_t i = 0; i < row.cols; ++i) sums[i] += widen(row.row<T>(0)[i]);
  });
}

void multiply_tile(const Product& product, int64_t item, int64_t row, int64_t col) {
  const int64_t rows = std::min(kTile, product.out.rows - row);
  const int64_t cols = std::min(kTile, product.out.cols - col);
  const int64_t depth = product.depth();
  const int64_t stretch = product.a.type == DType::kFp32 ? depth : kTile;
  alignas(64) Tile sums;
  alignas(64) Tile a_scratch;
  alignas(64) Tile b_scratch;
  for (int64_t k = 0; k < depth; k += stretch) {
    const int64_t count = std::min(stretch, depth - k);
    const Operand a =
        as_fp32(block_of(product.a, item * product.a_step, product.transpose_a, row, rows, k, count), a_scratch);
    const Operand b =
        as_fp32(block_of(product.b, item * product.b_step, product.transpose_b, k, count, col, cols), b_scratch);
    cblas_sgemm(CblasRowMajor, product.transpose_a ? CblasTrans : CblasNoTrans,
                product.transpose_b ? CblasTrans : CblasNoTrans, static_cast<int>(rows), static_cast<int>(cols),
                static_cast<int>(count), product.scale, a.data, a.stride, b.data, b.stride, k == 0 ? 0 : 1, sums.data(),
                kTile);
  }
  for (int64_t i = 0; i < rows; ++i) {
    const auto row_of = [&](Matrix matrix) {
      return block_of(matrix, item * product.out_step, false, row + i, 1, col, cols);
    };
    if (product.addend) add_row(row_of(product.addend), &sums[i * kTile]);
    if (product.bias) add_row(product.bias.columns(col, cols), &sums[i * kTile]);
    convert(&sums[i * kTile], DType::kFp32, row_of(product.out).data, product.out.type, cols);
  }
}

// The codes' values, which bf16 holds exactly.
Matrix values_of(const Fp8Matrix& matrix, std::vector<Bf16>& room) {
  room.resize(matrix.rows * matrix.cols);
  parallel_blocks(matrix.rows, 64, [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) {
      for (int64_t i = 0; i < matrix.cols; ++i)
        room[row * matrix.cols + i] = narrow<Bf16>(fp8_value(matrix.format, matrix.codes[row * matrix.stride + i]));
    }
  });
  return {reinterpret_cast<std::byte*>(room.data()), DType::kBf16, matrix.rows, matrix.cols};
}

class CpuProductKernels final : public ProductKernels {
 public:
  // oneTBB spreads the tiles, so OpenBLAS must not start threads of its own.
  CpuProductKernels() { openblas_set_num_threads(1); }

  void multiply(const Product& product) override {
    const int64_t across = ceil_div(product.out.cols, kTile);
    const int64_t tiles = ceil_div(product.out.rows, kTile) * across;
    // OpenBLAS's serial build gives wrong results when several threads call it at once.
    const int64_t tiles_a_task = openblas_get_parallel() == OPENBLAS_SEQUENTIAL ? product.batch * tiles : 1;
    parallel_blocks(product.batch * tiles, tiles_a_task, [&](int64_t begin, int64_t end) {
      for (int64_t index = begin; index < end; ++index) {
        multiply_tile(product, index / tiles, index % tiles / across * kTile, index % across * kTile);
      }
    });
  }

  // An emulation, which takes memory of its own and sums in fp32 throughout.
  void multiply_fp8(const Fp8Product& product) override {
    std::vector<Bf16> a;
    std::vector<Bf16> b;
    multiply({.a = values_of(product.a, a),
              .b = values_of(product.b, b),
              .out = product.out,
              .transpose_b = true,
              .scale = *product.a.scale * *product.b.scale,
              .addend = product.addend,
              .bias = product.bias});
  }
};

}  // namespace

std::unique_ptr<ProductKernels> ProductKernels::on_cpu() { return std::make_unique<CpuProductKernels>(); }

}  // namespace spillway

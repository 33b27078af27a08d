#include "tests/support/table.h"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>

namespace spillway::test {

Table::Table(int64_t row_count, int64_t col_count, double value)
    : rows(row_count), cols(col_count), values(row_count * col_count, value) {}

Table::Table(std::span<const float> row) : rows(1), cols(std::ssize(row)), values(row.begin(), row.end()) {}

Table::Table(const Matrix& in_host_memory) : Table(in_host_memory.rows, in_host_memory.cols) {
  with_type(in_host_memory.type, [&]<class T>(T) {
    for (int64_t row = 0; row < rows; ++row) {
      for (int64_t col = 0; col < cols; ++col) (*this)(row, col) = widen(in_host_memory.row<T>(row)[col]);
    }
  });
}

void Table::store(const Matrix& in_host_memory) const {
  with_type(in_host_memory.type, [&]<class T>(T) {
    for (int64_t row = 0; row < rows; ++row) {
      for (int64_t col = 0; col < cols; ++col) {
        in_host_memory.row<T>(row)[col] = narrow<T>(static_cast<float>((*this)(row, col)));
      }
    }
  });
}

Table Table::block(int64_t row, int64_t row_count, int64_t col, int64_t col_count) const {
  Table out(row_count, col_count);
  for (int64_t i = 0; i < row_count; ++i) std::copy_n(&values[(row + i) * cols + col], col_count, &out(i, 0));
  return out;
}

Table Table::transposed() const {
  Table out(cols, rows);
  for (int64_t i = 0; i < rows; ++i) {
    for (int64_t j = 0; j < cols; ++j) out(j, i) = (*this)(i, j);
  }
  return out;
}

void Table::add_at(int64_t row, int64_t col, const Table& term, double scale) {
  for (int64_t i = 0; i < term.rows; ++i) {
    for (int64_t j = 0; j < term.cols; ++j) (*this)(row + i, col + j) += scale * term(i, j);
  }
}

Table random_table(int64_t rows, int64_t cols, DType type, uint64_t seed, double reach) {
  Table out(rows, cols);
  const RandomKey key = RandomKey{seed}.with(0);
  with_type(type, [&]<class T>(T) {
    for (size_t i = 0; i < out.values.size(); ++i) {
      out.values[i] = widen(narrow<T>(static_cast<float>((key.bits(i) * 0x1p-31 - 1) * reach)));
    }
  });
  return out;
}

Table product(const Table& a, const Table& b, double scale) {
  Table out(a.rows, b.cols);
  for (int64_t i = 0; i < a.rows; ++i) {
    for (int64_t k = 0; k < a.cols; ++k) {
      const double factor = scale * a(i, k);
      for (int64_t j = 0; j < b.cols; ++j) out(i, j) += factor * b(k, j);
    }
  }
  return out;
}

double roundoff(DType type) {
  if (type == DType::kBf16) return 0x1p-8;
  return type == DType::kFp16 ? 0x1p-11 : 0x1p-24;
}

Tolerance rounded(DType type, int times) {
  const double of_subnormals = type == DType::kFp16 ? 0x1p-25 : 0;
  return {times * roundoff(type), 64 * roundoff(DType::kFp32), times * of_subnormals};
}

std::string mismatch(const Table& actual, const Table& expected, const Tolerance& tolerance) {
  if (actual.rows != expected.rows || actual.cols != expected.cols) {
    return fmt::format("{} x {} instead of {} x {}", actual.rows, actual.cols, expected.rows, expected.cols);
  }
  double largest = 0;
  for (const double value : expected.values) largest = std::max(largest, std::abs(value));
  int64_t wrong = 0;
  int64_t first = 0;
  double worst = 0;
  for (int64_t i = std::ssize(expected.values) - 1; i >= 0; --i) {
    const double error = std::abs(actual.values[i] - expected.values[i]);
    const double allowed =
        tolerance.relative * std::abs(expected.values[i]) + tolerance.of_largest * largest + tolerance.absolute;
    if (error <= allowed) continue;
    ++wrong;
    first = i;
    worst = std::max(worst, error);
  }
  if (wrong == 0) return "";
  return fmt::format("{} of {} x {} differ, by up to {:.3g} where the largest is {:.3g}; ({}, {}) is {}, not {}", wrong,
                     actual.rows, actual.cols, worst, largest, first / actual.cols, first % actual.cols,
                     actual.values[first], expected.values[first]);
}

double relative_distance(const Table& actual, const Table& expected) {
  double difference = 0;
  double size = 0;
  for (size_t i = 0; i < expected.values.size(); ++i) {
    difference += std::pow(actual.values.at(i) - expected.values[i], 2);
    size += std::pow(expected.values[i], 2);
  }
  return std::sqrt(difference / size);
}

}  // namespace spillway::test

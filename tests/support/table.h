#pragma once

// Plain double-precision matrices, for references.

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "runtime/base/matrix.h"

namespace spillway::test {

struct Table {
  Table(int64_t row_count, int64_t col_count, double value = 0);
  explicit Table(std::span<const float> row);
  explicit Table(const Matrix& in_host_memory);

  double& operator()(int64_t row, int64_t col) { return values[row * cols + col]; }
  double operator()(int64_t row, int64_t col) const { return values[row * cols + col]; }

  Table block(int64_t row, int64_t row_count, int64_t col, int64_t col_count) const;
  Table transposed() const;
  void add_at(int64_t row, int64_t col, const Table& term, double scale = 1);
  void store(const Matrix& in_host_memory) const;

  int64_t rows;
  int64_t cols;
  std::vector<double> values;
};

// Uniform between -reach and reach, and exact in `type`.
Table random_table(int64_t rows, int64_t cols, DType type, uint64_t seed, double reach = 1);

Table product(const Table& a, const Table& b, double scale = 1);

// The largest relative error of rounding to nearest.
double roundoff(DType type);

struct Tolerance {
  double relative = 0;    // Of each expected element.
  double of_largest = 0;  // Of the largest expected element, for the errors of sums.
  double absolute = 0;
};

// For a result that is worked out in fp32 and rounded to nearest once. Rounding stochastically counts as twice.
Tolerance rounded(DType type, int times = 1);

// Empty if the tables agree; otherwise how many elements do not, and the first of them. NaN agrees with nothing.
std::string mismatch(const Table& actual, const Table& expected, const Tolerance& tolerance = {});

// The norm of the difference over the norm of what is expected.
double relative_distance(const Table& actual, const Table& expected);

}  // namespace spillway::test

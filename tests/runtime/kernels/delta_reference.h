#pragma once

// Gated DeltaNet between its projections, a token at a time in double precision. Its gradients come from a tape of
// scalar operations, so they share no algebra with the kernels.

#include <cmath>
#include <cstdint>
#include <vector>

#include "runtime/kernels/delta_shape.h"
#include "tests/support/table.h"

namespace spillway::test {

// The inputs, or their gradients.
struct DeltaTables {
  Table qkv, z, b, a, convolution, log_rates, step_biases, norm_weight;
};

class DeltaReference {
 public:
  DeltaReference(const DeltaNet& shape, const std::vector<int32_t>& starts, const DeltaTables& in,
                 const Table& of_result)
      : result(of_result.rows, of_result.cols), gradients(in), shape_(shape), in_(in), of_result_(of_result) {
    DeltaTables& g = gradients;
    for (Table* table : {&g.qkv, &g.z, &g.b, &g.a, &g.convolution, &g.log_rates, &g.step_biases, &g.norm_weight}) {
      *table = Table(table->rows, table->cols);
    }
    for (size_t row = 1; row < starts.size(); ++row) {
      for (int head = 0; head < shape.value_heads; ++head) {
        tape_.assign(1, {});
        record(starts[row - 1], starts[row], head);
        for (auto entry = tape_.rbegin(); entry != tape_.rend(); ++entry) {
          tape_[entry->left].gradient += entry->gradient * entry->by_left;
          tape_[entry->right].gradient += entry->gradient * entry->by_right;
          if (entry->sink != nullptr) *entry->sink += entry->gradient;
        }
      }
    }
  }

  Table result;
  DeltaTables gradients;

 private:
  using Id = uint32_t;  // 0 is the constant zero.
  struct Entry {
    double value = 0;
    Id left = 0, right = 0;
    double by_left = 0, by_right = 0;
    double* sink = nullptr;
    double gradient = 0;
  };

  Id put(const Entry& entry) {
    tape_.push_back(entry);
    return static_cast<Id>(tape_.size() - 1);
  }
  double at(Id x) const { return tape_[x].value; }
  Id input(Table DeltaTables::*table, int64_t row, int64_t col) {
    return put({.value = (in_.*table)(row, col), .sink = &(gradients.*table)(row, col)});
  }
  Id add(Id x, Id y, double scale = 1) { return put({at(x) + scale * at(y), x, y, 1, scale}); }
  Id times(Id x, Id y) { return put({at(x) * at(y), x, y, at(y), at(x)}); }
  Id function(Id x, double value, double slope) { return put({value, x, 0, slope}); }
  Id exp(Id x, double sign) { return function(x, std::exp(sign * at(x)), sign * std::exp(sign * at(x))); }
  Id softplus(Id x) { return function(x, std::log1p(std::exp(at(x))), 1 / (1 + std::exp(-at(x)))); }
  Id sigmoid(Id x) {
    const double y = 1 / (1 + std::exp(-at(x)));
    return function(x, y, y * (1 - y));
  }
  Id silu(Id x) { return times(x, sigmoid(x)); }
  Id dot(const std::vector<Id>& x, const std::vector<Id>& y) {
    Id sum = 0;
    for (size_t i = 0; i < x.size(); ++i) sum = add(sum, times(x[i], y[i]));
    return sum;
  }

  // x / sqrt(factor * |x|^2 + epsilon)
  std::vector<Id> normed(std::vector<Id> x, double factor, double epsilon) {
    const Id squares = dot(x, x);
    const double root = 1 / std::sqrt(factor * at(squares) + epsilon);
    const Id scale = function(squares, root, -factor * root * root * root / 2);
    for (Id& element : x) element = times(element, scale);
    return x;
  }

  std::vector<Id> convolved(int start, int token, int64_t first, int size) {
    std::vector<Id> head;
    for (int64_t channel = first; channel < first + size; ++channel) {
      Id sum = 0;
      for (int tap = 0; tap < shape_.convolution_width; ++tap) {
        const int source = token + tap + 1 - shape_.convolution_width;
        if (source < start) continue;
        sum =
            add(sum, times(input(&DeltaTables::convolution, channel, tap), input(&DeltaTables::qkv, source, channel)));
      }
      head.push_back(silu(sum));
    }
    return head;
  }

  void record(int start, int end, int head) {
    const int keys = shape_.key_size;
    const int values = shape_.value_size;
    const int64_t key = int64_t{head / shape_.group()} * keys;
    const int64_t value = int64_t{head} * values;
    std::vector<std::vector<Id>> state(values, std::vector<Id>(keys));
    for (int token = start; token < end; ++token) {
      const std::vector<Id> q = normed(convolved(start, token, key, keys), keys, keys * 1e-6);
      const std::vector<Id> k = normed(convolved(start, token, shape_.key_width() + key, keys), 1, 1e-6);
      const std::vector<Id> v = convolved(start, token, 2 * shape_.key_width() + value, values);
      const Id beta = sigmoid(input(&DeltaTables::b, token, head));
      const Id step = softplus(add(input(&DeltaTables::a, token, head), input(&DeltaTables::step_biases, 0, head)));
      const Id decay = exp(times(exp(input(&DeltaTables::log_rates, 0, head), 1), step), -1);
      std::vector<Id> out;
      for (int j = 0; j < values; ++j) {
        for (Id& element : state[j]) element = times(element, decay);
        const Id written = times(beta, add(v[j], dot(state[j], k), -1));
        for (int i = 0; i < keys; ++i) state[j][i] = add(state[j][i], times(k[i], written));
        out.push_back(dot(state[j], q));
      }
      out = normed(out, 1.0 / values, shape_.norm_epsilon);
      for (int j = 0; j < values; ++j) {
        const Id gate = silu(input(&DeltaTables::z, token, value + j));
        const Id y = times(times(out[j], input(&DeltaTables::norm_weight, 0, j)), gate);
        result(token, value + j) = at(y);
        tape_[y].gradient = of_result_(token, value + j);
      }
    }
  }

  DeltaNet shape_;
  const DeltaTables& in_;
  const Table& of_result_;
  std::vector<Entry> tape_;
};

}  // namespace spillway::test

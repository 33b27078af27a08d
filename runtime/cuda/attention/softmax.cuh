#pragma once

// What happens to scores between two products, whichever instructions make those.

#include <cfloat>

#include "runtime/cuda/attention/share.cuh"

namespace spillway::attention {

// Over the four lanes that share a row.
__device__ inline float sum_of_row(float value) {
  value += __shfl_xor_sync(~0U, value, 1);
  return value + __shfl_xor_sync(~0U, value, 2);
}

__device__ inline float largest_of_row(float value) {
  value = fmaxf(value, __shfl_xor_sync(~0U, value, 1));
  return fmaxf(value, __shfl_xor_sync(~0U, value, 2));
}

// The softmax is taken on the way: sums so far are scaled down whenever a query meets a larger score.
template <class Shape>
class RunningSoftmax {
 public:
  __device__ RunningSoftmax(const Problem& problem, int head)
      : problem_(problem), head_(head), sink_(problem.sink<typename Shape::Element>(head)) {
#pragma unroll
    for (float& value : largest_) value = fmaxf(sink_, -FLT_MAX);
  }

  // Turns the scores into weights that go with the sums so far.
  __device__ void weigh(Scores<Shape>& scores, Sums<Shape>& out) {
    const float scale = problem_.scale * kLog2OfE;
    float top[kRows] = {};
    scores.for_each([&](float score, int row, int column) { top[row] = column == 0 ? score : fmaxf(top[row], score); });
    float shrink[kRows];
#pragma unroll
    for (int row = 0; row < kRows; ++row) {
      const float before = largest_[row];
      largest_[row] = fmaxf(before, largest_of_row(top[row]) * scale);
      shrink[row] = power_of_two(before - largest_[row]);
      total_[row] *= shrink[row];
    }
    out.for_each([&](float& sum, int row, int) { sum *= shrink[row]; });
    scores.for_each([&](float& score, int row, int) {
      score = power_of_two(fmaf(score, scale, -largest_[row]));
      total_[row] += score;
    });
  }

  // Also writes the statistics.
  __device__ void normalise(Sums<Shape>& out, const Share<Shape, true>& share) {
#pragma unroll
    for (int row = 0; row < kRows; ++row) {
      const float sum = sum_of_row(total_[row]) + power_of_two(sink_ - largest_[row]);
      total_[row] = __fdividef(1, sum);
      if (share.speaks_for(row)) {
        problem_.statistics[int64_t{share.row.start + share.token_of(row)} * problem_.heads + head_] =
            (largest_[row] + __log2f(sum)) * (1 / kLog2OfE);
      }
    }
    out.for_each([&](float& sum, int row, int) { sum *= total_[row]; });
  }

 private:
  static constexpr int kRows = Sums<Shape>::kRows;

  const Problem& problem_;
  int head_;
  float sink_;
  float largest_[kRows];     // Of the scaled scores.
  float total_[kRows] = {};  // Of this lane's exponentials.
};

// The softmax's derivative, for a warp that owns queries.
template <class Shape>
class OwnedSummaries {
 public:
  static constexpr int kRows = Sums<Shape>::kRows;

  __device__ OwnedSummaries(const Problem& problem, const Share<Shape, true>& share, int head)
      : problem_(problem), share_(share), head_(head) {
#pragma unroll
    for (int row = 0; row < kRows; ++row) {
      if (share.token_of(row) < share.row.length) of_[row].log_sum = problem.statistics[index(row)];
    }
  }

  // Takes this lane's part of the dot product of a query's output and its gradient. Passes the summary on to the keys'
  // kernel, and writes the sink's term.
  __device__ void complete(int row, float part_of_dot) {
    of_[row] = {of_[row].log_sum * kLog2OfE, sum_of_row(part_of_dot)};
    if (!share_.speaks_for(row)) return;
    problem_.summaries[int64_t{head_} * problem_.tokens + share_.row.start + share_.token_of(row)] = of_[row];
    if (problem_.sinks == nullptr) return;
    problem_.sink_terms[index(row)] =
        -power_of_two(problem_.sink<typename Shape::Element>(head_) - of_[row].log_sum) * of_[row].mean;
  }

  __device__ void to_probabilities(Scores<Shape>& scores) const {
    const float scale = problem_.scale * kLog2OfE;
    scores.for_each([&](float& score, int row, int) { score = power_of_two(fmaf(score, scale, -of_[row].log_sum)); });
  }

  // From the probabilities' gradient to that of the scores.
  __device__ void through_softmax(Scores<Shape>& slopes, Scores<Shape>& probabilities) const {
    slopes.for_each(
        [&](float& slope, int row, int column) { slope = probabilities(row, column) * (slope - of_[row].mean); });
  }

 private:
  __device__ int64_t index(int row) const {
    return int64_t{share_.row.start + share_.token_of(row)} * problem_.heads + head_;
  }

  const Problem& problem_;
  const Share<Shape, true>& share_;
  int head_;
  QuerySummary of_[kRows] = {};
};

// The same for a warp that owns keys, with the passing queries' summaries in shared memory.
template <class Shape>
class PassingSummaries {
 public:
  static constexpr int kBytes = Shape::kPassing * sizeof(QuerySummary);

  __device__ PassingSummaries(const Problem& problem, uint32_t place) : problem_(problem), place_(place) {}

  // Starts to copy the summary of the tile's query `index`.
  __device__ void start(const Row& row, int head, int first, int index) const {
    start_copy<sizeof(QuerySummary)>(place_ + index * sizeof(QuerySummary),
                                     problem_.summaries + int64_t{head} * problem_.tokens + row.start + first + index,
                                     first + index < row.length);
  }

  __device__ void to_probabilities(Scores<Shape>& scores) const {
    const float scale = problem_.scale * kLog2OfE;
    for_each([&](const QuerySummary& summary, int row, int column) {
      scores(row, column) = power_of_two(fmaf(scores(row, column), scale, -summary.log_sum));
    });
  }

  __device__ void through_softmax(Scores<Shape>& slopes, Scores<Shape>& probabilities) const {
    for_each([&](const QuerySummary& summary, int row, int column) {
      slopes(row, column) = probabilities(row, column) * (slopes(row, column) - summary.mean);
    });
  }

 private:
  template <class Body>
  __device__ void for_each(const Body& body) const {
#pragma unroll
    for (int column = 0; column < Shape::kPassing; column += 8) {
      const uint4 two = load_shared(place_ + (column + first_column()) * sizeof(QuerySummary));
#pragma unroll
      for (int row = 0; row < Scores<Shape>::kRows; ++row) {
        body(QuerySummary{__uint_as_float(two.x), __uint_as_float(two.y)}, row, column);
        body(QuerySummary{__uint_as_float(two.z), __uint_as_float(two.w)}, row, column + 1);
      }
    }
  }

  const Problem& problem_;
  uint32_t place_;
};

}  // namespace spillway::attention

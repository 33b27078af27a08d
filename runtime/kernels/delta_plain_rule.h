#pragma once

// The delta rule a token at a time, for the CPU and the GPU. A team of threads takes a row and a key head, whose state
// has a column for each element of its group's values. Team::each(count, body) shares a loop out, and waits for its
// end.

#include <algorithm>

#include "runtime/kernels/delta_net.h"

namespace spillway::delta {

// The backward pass keeps the state at each chunk's start, and from there makes a chunk's states again.
struct PlainRoom {
  static constexpr int kColumnTerms = 4;

  PlainRoom(const DeltaNet& shape, int64_t tokens, bool backward)
      : teams(std::min<int64_t>(ceil_div<int64_t>(tokens, 4 * kDeltaChunk), PlainDeltaKernels::kMostRowsAtOnce) *
              shape.key_heads),
        floats_a_team(
            (backward ? (std::min<int64_t>(tokens, kDeltaChunk) + 1) * shape.key_size + kColumnTerms : shape.key_size) *
            (shape.value_width() / shape.key_heads)),
        slots(backward ? ceil_div<int64_t>(tokens, kDeltaChunk) : 0) {}

  int64_t teams, floats_a_team, slots;
};

template <class T, class Team>
class PlainRule {
 public:
  // `own` has a row for each team, and `starts` one for each slot.
  SPILLWAY_INLINE PlainRule(const DeltaPiece& piece, const Matrix& own, const Matrix& starts, int team)
      : piece_(piece),
        starts_(starts),
        lane_(team / piece.shape.key_heads),
        lanes_(static_cast<int>(own.rows / piece.shape.key_heads)),
        key_head_(team % piece.shape.key_heads),
        keys_(piece.shape.key_size),
        values_(piece.shape.value_size),
        columns_(piece.shape.group() * values_),
        elements_(int64_t{keys_} * columns_),
        own_(own.row<float>(team)) {}

  SPILLWAY_INLINE void forward() const {
    for (int row = lane_; row < piece_.cut.row_count; row += lanes_) {
      const DeltaChunk* chunks = piece_.cut.chunks + piece_.cut.rows[row].first_chunk;
      const DeltaChunk last = chunks[piece_.cut.rows[row].chunks - 1];
      copy(chunks->before > 0 ? share(piece_.state_before) : nullptr, own_);
      for (int token = chunks->first; token < last.first + last.length; ++token) step(token, own_, own_, true);
      if (last.after > 0) copy(own_, share(piece_.state_after));
    }
  }

  SPILLWAY_INLINE void backward() const {
    float* terms = own_;
    float* gradient = terms + PlainRoom::kColumnTerms * columns_;
    float* states = gradient + elements_;
    for (int row = lane_; row < piece_.cut.row_count; row += lanes_) {
      const DeltaChunk* chunks = piece_.cut.chunks + piece_.cut.rows[row].first_chunk;
      const int count = piece_.cut.rows[row].chunks;
      copy(chunks->before > 0 ? share(piece_.state_before) : nullptr, states);
      for (int index = 0; index < count; ++index) {
        const DeltaChunk chunk = chunks[index];
        if (chunk.before > 0) copy(states, start_of(chunk));
        for (int i = 0; index + 1 < count && i < chunk.length; ++i) step(chunk.first + i, states, states, false);
      }
      copy(chunks[count - 1].after > 0 ? share(piece_.state_gradient) : nullptr, gradient);
      for (int index = count - 1; index >= 0; --index) {
        const DeltaChunk chunk = chunks[index];
        copy(chunk.before > 0 ? start_of(chunk) : nullptr, states);
        for (int i = 0; i + 1 < chunk.length; ++i) {
          step(chunk.first + i, states + i * elements_, states + (i + 1) * elements_, false);
        }
        for (int i = chunk.length - 1; i >= 0; --i) step_back(chunk.first + i, states + i * elements_, gradient, terms);
      }
      if (chunks->before > 0) copy(gradient, share(piece_.state_gradient));
    }
  }

 private:
  SPILLWAY_INLINE int64_t at(int key, int column) const {
    return Team::kRunsAlongColumns ? int64_t{key} * columns_ + column : int64_t{column} * keys_ + key;
  }
  SPILLWAY_INLINE float* share(float* of_all_heads) const { return of_all_heads + key_head_ * elements_; }
  SPILLWAY_INLINE float* start_of(DeltaChunk chunk) const { return share(starts_.row<float>(chunk.slot())); }
  SPILLWAY_INLINE T* query(int token) const { return piece_.mixed.row<T>(token) + key_head_ * keys_; }
  SPILLWAY_INLINE T* key(int token) const { return query(token) + piece_.shape.key_width(); }
  SPILLWAY_INLINE T* value(int token) const {
    return piece_.mixed.row<T>(token) + 2 * piece_.shape.key_width() + key_head_ * columns_;
  }
  SPILLWAY_INLINE T* out(int token) const { return piece_.out.row<T>(token) + key_head_ * columns_; }
  SPILLWAY_INLINE int head_of(int column) const { return (key_head_ * columns_ + column) / values_; }
  SPILLWAY_INLINE DeltaGates gates_of(int token, int column) const {
    return DeltaGates::of<T>(piece_, token, head_of(column));
  }

  // Null stands for zeros.
  SPILLWAY_INLINE void copy(const float* from, float* to) const {
    Team::each(elements_, [&](int64_t i) { to[i] = from != nullptr ? from[i] : 0; });
  }

  SPILLWAY_INLINE float read(const float* state, const T* by, int column) const {
    float sum = 0;
    for (int i = 0; i < keys_; ++i) sum += state[at(i, column)] * widen(by[i]);
    return sum;
  }

  SPILLWAY_INLINE void step(int token, const float* before, float* after, bool writes_out) const {
    const T* k = key(token);
    Team::each(columns_, [&](int column) {
      const DeltaGates gates = gates_of(token, column);
      const float decay = expf(gates.log_decay);
      const float written = gates.beta * (widen(value(token)[column]) - decay * read(before, k, column));
      for (int i = 0; i < keys_; ++i) after[at(i, column)] = decay * before[at(i, column)] + widen(k[i]) * written;
      if (writes_out) out(token)[column] = narrow<T>(read(after, query(token), column));
    });
  }

  // Carries the state's gradient over a token, whose query, key and value then give way to their gradients.
  SPILLWAY_INLINE void step_back(int token, const float* before, float* gradient, float* terms) const {
    T* q = query(token);
    T* k = key(token);
    const T* d_out = out(token);
    float* written = terms;
    float* d_value = written + columns_;
    float* d_log_decay = d_value + columns_;
    float* d_b = d_log_decay + columns_;
    Team::each(columns_, [&](int column) {
      const DeltaGates gates = gates_of(token, column);
      const float decay = expf(gates.log_decay);
      const float recalled = read(before, k, column);
      float along = 0;
      for (int i = 0; i < keys_; ++i) {
        gradient[at(i, column)] += widen(q[i]) * widen(d_out[column]);
        along += gradient[at(i, column)] * before[at(i, column)];
      }
      const float d_written = read(gradient, k, column);
      written[column] = gates.beta * (widen(value(token)[column]) - decay * recalled);
      d_value[column] = gates.beta * d_written;
      d_log_decay[column] = decay * (along - d_value[column] * recalled);
      d_b[column] = d_written * written[column] * (1 - gates.beta);
      value(token)[column] = narrow<T>(d_value[column]);
    });
    Team::each(keys_, [&](int i) {
      float d_query = 0;
      float d_key = 0;
      for (int first = 0; first < columns_; first += values_) {
        const float decay = expf(gates_of(token, first).log_decay);
        for (int column = first; column < first + values_; ++column) {
          const float decayed = decay * before[at(i, column)];
          float& d_state = gradient[at(i, column)];
          d_query += widen(d_out[column]) * (decayed + widen(k[i]) * written[column]);
          d_key += d_state * written[column] - decayed * d_value[column];
          d_state = decay * (d_state - widen(k[i]) * d_value[column]);
        }
      }
      q[i] = narrow<T>(d_query);
      k[i] = narrow<T>(d_key);
    });
    Team::each(piece_.shape.group(), [&](int member) { finish_gates(token, member * values_, d_log_decay, d_b); });
  }

  SPILLWAY_INLINE void finish_gates(int token, int first, const float* d_log_decay, const float* d_b) const {
    float of_log_decay = 0;
    float of_b = 0;
    for (int column = first; column < first + values_; ++column) {
      of_log_decay += d_log_decay[column];
      of_b += d_b[column];
    }
    const int head = head_of(first);
    const DeltaGates gates = gates_of(token, first);
    piece_.gates_gradient.row<T>(token)[head] = narrow<T>(of_b);
    piece_.gates_gradient.row<T>(token)[piece_.shape.value_heads + head] = narrow<T>(of_log_decay * gates.slope);
    piece_.partials.log_rates.row<float>(lane_)[head] += of_log_decay * gates.log_decay;
    piece_.partials.step_biases.row<float>(lane_)[head] += of_log_decay * gates.slope;
  }

  const DeltaPiece& piece_;
  const Matrix& starts_;
  int lane_, lanes_;  // The team takes every so many rows.
  int key_head_, keys_, values_, columns_;
  int64_t elements_;
  float* own_;
};

template <bool kBackward>
struct RuleWork {
  template <class T, class Team>
  SPILLWAY_INLINE void run(int team) const {
    const PlainRule<T, Team> rule(piece, own, starts, team);
    if constexpr (kBackward) {
      rule.backward();
    } else {
      rule.forward();
    }
  }

  DeltaPiece piece;
  Matrix own, starts;
};

}  // namespace spillway::delta

#include <algorithm>
#include <array>
#include <numeric>

#include "runtime/cpu/normaliser.h"
#include "runtime/cpu/rows.h"
#include "runtime/kernels/routing.h"

namespace spillway {
namespace {

using ByExpert = std::array<float, kMostExperts>;

struct Balance {
  const ByExpert& loads;  // Each expert's slots a token in this token's row, times the number of experts.
  const ByExpert& probabilities;
  float loss;
};

// Calls body(T{}, token, balance) for each token.
template <class Body>
void for_each_token(const Routing& routing, const RowStarts& rows, const Body& body) {
  const int64_t experts = routing.logits.cols;
  for_each_row(routing.logits.type, rows.rows, rows.longest * experts, [&]<class T>(T, int64_t row) {
    const int64_t first = rows.starts[row];
    const int64_t end = rows.starts[row + 1];
    ByExpert loads{};
    for (int64_t slot = first * routing.top_k; slot < end * routing.top_k; ++slot) ++loads[routing.experts[slot]];
    for (int64_t i = 0; i < experts; ++i) loads[i] *= static_cast<float>(experts) / static_cast<float>(end - first);
    ByExpert probabilities{};
    for (int64_t token = first; token < end; ++token) {
      const T* logits = routing.logits.row<T>(token);
      const Normaliser all = normaliser(logits, experts);
      float loss = 0;
      for (int64_t i = 0; i < experts; ++i) {
        probabilities[i] = all.probability(widen(logits[i]));
        loss += probabilities[i] * loads[i];
      }
      body(T{}, token, Balance{loads, probabilities, loss});
    }
  });
}

class CpuRoutingKernels final : public RoutingKernels {
 public:
  void route(const Routing& routing) override {
    for_each_row(routing.logits, [&]<class T>(T, int64_t token) {
      const T* logits = routing.logits.row<T>(token);
      float* weights = routing.weights + token * routing.top_k;
      const Normaliser all = normaliser(logits, routing.logits.cols);
      uint64_t last = UINT64_MAX;
      for (int choice = 0; choice < routing.top_k; ++choice) {
        uint64_t best = 0;
        for (int expert = 0; expert < routing.logits.cols; ++expert) {
          if (const uint64_t rank = expert_rank(widen(logits[expert]), expert); rank < last)
            best = std::max(best, rank);
        }
        last = best;
        routing.experts[token * routing.top_k + choice] = expert_of_rank(best);
        weights[choice] = all.probability(widen(logits[expert_of_rank(best)]));
      }
      const float sum = routing.normalise ? std::accumulate(weights, weights + routing.top_k, 0.0F) : 1;
      for (int choice = 0; choice < routing.top_k; ++choice) weights[choice] /= sum;
    });
  }

  void sort_slots(const int32_t* experts, int64_t slots, int32_t* places, int32_t* sources,
                  std::span<int32_t> counts) override {
    std::ranges::fill(counts, 0);
    for (int64_t slot = 0; slot < slots; ++slot) ++counts[experts[slot]];
    std::array<int32_t, kMostExperts> next{};
    std::exclusive_scan(counts.begin(), counts.end(), next.begin(), 0);
    for (int32_t slot = 0; slot < slots; ++slot) {
      places[slot] = next[experts[slot]]++;
      sources[places[slot]] = slot;
    }
  }

  void balance_losses(const Routing& routing, const RowStarts& rows, float* losses) override {
    for_each_token(routing, rows, [&](auto, int64_t token, const Balance& balance) { losses[token] = balance.loss; });
  }

  // The weights are a softmax: over the chosen experts where they are normalised, and otherwise over all.
  void route_backward(const Routing& routing, const RowStarts& rows, const float* weight_gradients, float balance_scale,
                      Matrix logits_gradient) override {
    for_each_token(routing, rows, [&]<class T>(T, int64_t token, const Balance& balance) {
      const int64_t first = token * routing.top_k;
      const int64_t end = first + routing.top_k;
      float mean = 0;
      for (int64_t slot = first; slot < end; ++slot) mean += routing.weights[slot] * weight_gradients[slot];
      const float of_all = routing.normalise ? 0 : mean;
      const float of_chosen = routing.normalise ? mean : 0;
      for (int64_t expert = 0; expert < logits_gradient.cols; ++expert) {
        float gradient =
            balance.probabilities[expert] * (balance_scale * (balance.loads[expert] - balance.loss) - of_all);
        for (int64_t slot = first; slot < end; ++slot) {
          if (routing.experts[slot] == expert) gradient += routing.weights[slot] * (weight_gradients[slot] - of_chosen);
        }
        logits_gradient.row<T>(token)[expert] = narrow<T>(gradient);
      }
    });
  }

  std::span<const int32_t> read_counts(std::span<const int32_t> counts) override { return counts; }

  void write_counts(std::span<const int32_t> counts, int32_t* out) override { std::ranges::copy(counts, out); }
};

}  // namespace

std::unique_ptr<RoutingKernels> RoutingKernels::on_cpu() { return std::make_unique<CpuRoutingKernels>(); }

}  // namespace spillway

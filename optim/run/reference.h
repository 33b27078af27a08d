#pragma once

#include <filesystem>
#include <unordered_map>

#include "optim/data/dataset.h"
#include "optim/session/session.h"

namespace spillway {

// For each row of the sequences in turn, the sum of the log-probabilities of its targets.
std::vector<double> row_log_probabilities(Session& session, std::span<const Sequence> sequences);

// Those sums as a run's first model gave them. They stand in for that model, which so takes no memory. A row is known
// by its tokens, so they outlast any change in the data's order.
class Reference {
 public:
  void read(const std::filesystem::path& checkpoint);  // Adds those that it holds.
  void write(const std::filesystem::path& checkpoint) const;

  bool covers(const Dataset& data) const;
  // The session must hold the first model.
  void compute(Session& session, const Dataset& data, const Notify& notify);

  double of(const Row& row) const { return sums_.at(key_of(row)); }

 private:
  static uint64_t key_of(const Row& row);
  bool covers(const Sequence& sequence) const;

  std::unordered_map<uint64_t, double> sums_;
};

}  // namespace spillway

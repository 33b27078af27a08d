#include "tools/reports/self_check.h"

#include <algorithm>
#include <cmath>

namespace spillway {
namespace {

// Over the whole, and over the row that is worst. A fault at one token or one tile hardly moves the first.
struct Errors {
  double whole = 0;
  double row = 0;
};

// A row is measured against its own length, or the mean one if that is more.
Errors errors_of(std::span<const float> got, std::span<const float> exact, size_t columns) {
  std::vector<std::pair<double, double>> rows(exact.size() / columns);  // The squares of the error and of the length.
  double error = 0;
  double length = 0;
  for (size_t i = 0; i < exact.size(); ++i) {
    rows[i / columns].first += std::pow(double{got[i]} - exact[i], 2);
    rows[i / columns].second += std::pow(double{exact[i]}, 2);
  }
  for (const auto& [row_error, row_length] : rows) {
    error += row_error;
    length += row_length;
  }
  if (error == 0) return {};  // As where no token chose an expert.
  Errors errors{std::sqrt(error / length)};
  for (const auto& [row_error, row_length] : rows) {
    errors.row =
        std::max(errors.row, std::sqrt(row_error / std::max(row_length, length / static_cast<double>(rows.size()))));
  }
  return errors;
}

}  // namespace

Finding compare(const TinyResult& tested, const TinyResult& exact, const TinyResult& rounded) {
  Finding worst;
  const auto consider = [&](const std::string& what, double error, double limit) {
    if (std::isnan(error)) error = INFINITY;
    if (error / limit > worst.error / worst.limit || worst.what.empty()) worst = {what, error, limit};
  };
  const auto consider_all = [&](const std::string& what, std::string_view part, std::span<const float> got,
                                std::span<const float> truth, std::span<const float> yardstick, size_t columns) {
    if (got.size() != truth.size()) return consider(what, INFINITY, 1);
    const Errors ours = errors_of(got, truth, columns);
    const Errors usual = errors_of(yardstick, truth, columns);
    // A few numbers can happen to round well, so their yardstick says less.
    const double least = truth.size() < 64 ? 0.05 : (truth.size() < 4096 ? 0.015 : 0.002);
    consider(what, ours.whole, least + 2 * usual.whole);
    if (columns < truth.size()) consider(fmt::format("{} of {}", part, what), ours.row, 0.01 + 3 * usual.row);
  };
  consider_all("the log-probabilities", "one", tested.log_probabilities, exact.log_probabilities,
               rounded.log_probabilities, 1);
  for (const auto& [name, truth] : exact.gradients) {
    const auto found = tested.gradients.find(name);
    consider_all("the gradient of " + name, "a row",
                 found == tested.gradients.end() ? std::span<const float>() : found->second.values, truth.values,
                 rounded.gradients.at(name).values,
                 truth.values.size() / (truth.shape.size() > 1 ? truth.shape[0] : 1));
  }
  consider("the loss's drop after an update", std::abs(tested.loss_drop / rounded.loss_drop - 1), 0.02);
  return worst;
}

}  // namespace spillway

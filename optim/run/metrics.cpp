#include "optim/run/metrics.h"

#include <charconv>
#include <cmath>

namespace spillway {
namespace {

std::string number(double value) { return std::isfinite(value) ? fmt::format("{}", value) : "null"; }

std::string further_keys(const NamedFigures& figures, std::string_view prefix = "", double divisor = 1) {
  std::string text;
  for (const auto& [name, value] : figures)
    text += fmt::format(R"(, "{}{}": {})", prefix, name, number(value / divisor));
  return text;
}

}  // namespace

MetricsLog::MetricsLog(std::filesystem::path path, int64_t steps) : path_(std::move(path)) {
  if (steps > 0) keep_steps(steps);
  out_.open(path_, steps > 0 ? std::ios::app : std::ios::trunc);
  if (!out_) refuse("cannot write {}; choose another --out", path_.string());
}

// Lines are in the order of their steps, and a killed process may have left the last one unfinished.
void MetricsLog::keep_steps(int64_t steps) {
  std::ifstream in(path_);
  if (!in) return;
  size_t kept = 0;
  for (std::string line; std::getline(in, line) && !in.eof(); kept += line.size() + 1) {
    constexpr std::string_view kStart = R"({"step": )";
    if (!line.starts_with(kStart)) continue;
    int64_t step = 0;
    std::from_chars(line.data() + kStart.size(), line.data() + line.size(), step);
    if (step > steps) break;
    if (line.find(R"("eval_loss")") != std::string::npos) evaluated_ = step;
  }
  std::filesystem::resize_file(path_, kept);
}

std::string MetricsLog::write(std::string line) {
  out_ << line + "\n" << std::flush;
  if (!out_) fail("cannot write {}; is the disk full?", path_.string());
  return line;
}

std::string MetricsLog::add_evaluation(int64_t step, const Measure& sums, double seconds) {
  evaluated_ = step;
  return write(fmt::format(R"({{"step": {}, "eval_loss": {}, "eval_targets": {}{}, "eval_seconds": {}}})", step,
                           number(sums.mean_loss()), sums.targets,
                           further_keys(sums.figures, "eval_", static_cast<double>(sums.count)), seconds));
}

std::string MetricsLog::add(const StepReport& report) {
  const StepResult& result = report.result;
  return write(fmt::format(
      R"({{"step": {}, "epoch": {}, "loss": {}, "grad_norm": {}, "lr": {}, "loss_scale": {}, "tokens": {}, )"
      R"("targets": {}{}, "step_seconds": {}, "device_peak_bytes": {}, "host_peak_bytes": {}{}{}}})",
      report.step, report.epoch, number(result.loss), number(result.gradient_norm), result.learning_rate,
      result.loss_scale, result.counts.tokens, result.counts.targets, further_keys(report.figures), report.seconds,
      report.device_peak_bytes, report.host_peak_bytes,
      result.balance_loss ? R"(, "balance_loss": )" + number(*result.balance_loss) : "",
      result.skipped ? R"(, "skipped": true)" : ""));
}

}  // namespace spillway

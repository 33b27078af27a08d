#include "tools/train/metrics.h"

#include <cmath>

namespace spillway {
namespace {

std::string number(double value) { return std::isfinite(value) ? fmt::format("{}", value) : "null"; }

}  // namespace

MetricsLog::MetricsLog(std::filesystem::path path) : path_(std::move(path)), out_(path_) {
  if (!out_) refuse("cannot write {}; choose another --out", path_.string());
}

void MetricsLog::add(const StepReport& report) {
  const StepResult& result = report.result;
  out_ << fmt::format(
              R"({{"step": {}, "epoch": {}, "loss": {}, "grad_norm": {}, "lr": {}, "loss_scale": {}, "tokens": {}, )"
              R"("targets": {}, "step_seconds": {}, "device_peak_bytes": {}, "host_peak_bytes": {}{}{}}})"
              "\n",
              report.step, report.epoch, number(result.loss), number(result.gradient_norm), result.learning_rate,
              result.loss_scale, result.counts.tokens, result.counts.targets, report.seconds, report.device_peak_bytes,
              report.host_peak_bytes, result.balance_loss ? R"(, "balance_loss": )" + number(*result.balance_loss) : "",
              result.skipped ? R"(, "skipped": true)" : "")
       << std::flush;
  if (!out_) fail("cannot write {}; is the disk full?", path_.string());
}

}  // namespace spillway

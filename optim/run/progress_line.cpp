#include "optim/run/progress_line.h"

#include <algorithm>

#include "runtime/base/units.h"

namespace spillway {

std::string ProgressLine::after(const StepReport& report) {
  // The first step warms up and has no update to finish, so the second replaces it in the running mean.
  constexpr int64_t kMemory = 20;
  usual_seconds_ +=
      (report.seconds - usual_seconds_) / static_cast<double>(std::clamp<int64_t>(reports_++, 1, kMemory));
  const StepResult& result = report.result;
  return fmt::format(
      "step {}/{}  loss {:.4f}  {}  lr {:.1e}  {} tokens/s  {} {}  host {}  {} left", report.step, total_steps_,
      result.loss,
      result.skipped ? "skipped: a gradient is not finite" : fmt::format("norm {:.3g}", result.gradient_norm),
      result.learning_rate,
      with_commas(static_cast<int64_t>(static_cast<double>(result.counts.tokens) / report.seconds)),
      on_gpu_ ? "GPU" : "device", format_bytes(report.device_peak_bytes), format_bytes(report.host_peak_bytes),
      format_seconds(usual_seconds_ * static_cast<double>(total_steps_ - report.step)));
}

}  // namespace spillway

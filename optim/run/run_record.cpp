#include "optim/run/run_record.h"

namespace spillway {
namespace {

double number(const RunRecord& record, const std::string& key, double most) {
  const auto found = record.progress.find(key);
  if (found == record.progress.end() || found->second < 0 || found->second > most) {
    throw DamagedCheckpoint(fmt::format("the manifest of step {} has no valid progress.{}", record.step, key));
  }
  return found->second;
}

int64_t count(const RunRecord& record, const std::string& key, double most = 0x1p53) {
  return static_cast<int64_t>(number(record, key, most));
}

}  // namespace

void record_progress(RunRecord& record, const Progress& progress, const LoopState& loop) {
  record.step = progress.steps;
  record.progress = {{"updates", progress.updates},
                     {"updates_before_moments", progress.updates_before_moments},
                     {"loss_scale", progress.loss_scale.scale},
                     {"loss_scale_dynamic", progress.loss_scale.dynamic},
                     {"loss_scale_good_steps", progress.loss_scale.good_steps},
                     {"loss_scale_skips_at_least", progress.loss_scale.skips_at_least},
                     {"epoch", loop.position.epoch},
                     {"sequence", loop.position.sequence}};
  if (loop.first_loss) record.progress["first_loss"] = *loop.first_loss;
}

Progress recorded_progress(const RunRecord& record) {
  return {.steps = record.step,
          .updates = count(record, "updates"),
          .updates_before_moments = count(record, "updates_before_moments"),
          .loss_scale = {.scale = number(record, "loss_scale", 0x1p1000),
                         .dynamic = count(record, "loss_scale_dynamic") != 0,
                         .good_steps = static_cast<int>(count(record, "loss_scale_good_steps", INT32_MAX)),
                         .skips_at_least = static_cast<int>(count(record, "loss_scale_skips_at_least", INT32_MAX))}};
}

LoopState recorded_loop(const RunRecord& record) {
  LoopState loop{{count(record, "epoch"), count(record, "sequence")}};
  if (record.progress.contains("first_loss")) loop.first_loss = record.progress.at("first_loss");
  return loop;
}

}  // namespace spillway

#include "tools/cli/commands.h"
#include "tools/cli/run_flags.h"
#include "tools/reports/plan_report.h"

namespace spillway {

void plan_command(Arguments arguments, const Notify& notify) {
  Flags flags("plan",
              "Shows where the memory and the time of `spillway train` with these flags would go. It needs only "
              "the model's config, and allocates and writes nothing.");
  RunOptions options;
  bool json = false;
  bool schedule = false;
  flags.toggle("--json", json, "Print one JSON object");
  flags.toggle("--schedule", schedule, "Print every instruction of the step");
  flags.text("--machine", "FILE|h100", options.machine,
             "Plan for a profile from `spillway doctor`, or the reference machine");
  add_run_flags(flags, options);
  if (!flags.parse(arguments)) return;
  const Job job(options, Job::Purpose::kPlan, notify);
  const Plan plan = job.plan();
  if (schedule) return fmt::print("{}", to_text(plan.schedule, job.step().graph().blocks()));
  fmt::print("{}", json ? plan_json(job, plan) : plan_text(job, plan));
}

}  // namespace spillway

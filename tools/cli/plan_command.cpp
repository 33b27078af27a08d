#include "optim/run/plan_report.h"
#include "optim/run/prepared_run.h"
#include "optim/session/machine_profile.h"
#include "runtime/base/printable.h"
#include "tools/cli/commands.h"
#include "tools/cli/flags.h"

namespace spillway {

void plan_command(Arguments arguments, const Notify& notify) {
  Flags flags("plan",
              "Shows where the memory and the time of `spillway train` with these flags would go. It needs only "
              "the model's config, and allocates nothing. With --data it plans for the steps that those rows give.");
  Settings options;
  bool json = false;
  bool schedule = false;
  flags.add(option::toggle("--json", json, "Print one JSON object"));
  flags.add(option::toggle("--schedule", schedule, "Print every instruction of the step"));
  for (const Option& option : machine_options(options, "Plan for")) flags.add(option);
  flags.add(options);
  if (!flags.parse(arguments)) return;
  std::vector<StagePlan> stages;
  PreparedRun run(options, Blueprint::Purpose::kPlan, notify);
  for (Settings& stage = run.settings; stage.planned_stage < stage.pp; ++stage.planned_stage) {
    auto blueprint = stages.empty()
                         ? std::move(run.blueprint)
                         : std::make_unique<Blueprint>(
                               stage, Blueprint::Purpose::kPlan, [](const std::string&) {}, nullptr, run.model);
    Plan plan = blueprint->plan();
    stages.push_back({std::move(blueprint), std::move(plan)});
  }
  if (json) return fmt::print("{}", plan_json(stages));
  for (const auto& [blueprint, plan] : stages) {
    if (stages.size() > 1)
      fmt::print("{}Stage {}\n", blueprint == stages.front().blueprint ? "" : "\n", blueprint->options().planned_stage);
    fmt::print("{}", schedule ? to_text(plan.schedule, blueprint->step().graph().blocks())
                              : printable_lines(plan_text(*blueprint, plan)));
  }
  if (!schedule) fmt::print("{}", machines_text(stages));
}

}  // namespace spillway

#include "optim/run/timed_run.h"
#include "optim/session/machine_profile.h"
#include "runtime/io/replace.h"
#include "tools/cli/commands.h"
#include "tools/cli/flags.h"
#include "tools/reports/report_folder.h"
#include "tools/tune/tuning.h"

namespace spillway {

void tune_command(Arguments arguments, const Notify& notify) {
  Flags flags(
      "tune",
      "Sweeps the three fractions of static placement in the simulator, for `spillway train` with these flags, "
      "and ranks them beside auto. A fraction that is given is held. --out gets a plot of speed against memory.");
  constexpr int64_t kDefaultSteps = 5;
  Settings options;
  bool json = false;
  int measured = 0;
  int rows = 10;
  flags.add(option::toggle("--json", json, "Print one JSON object, with every setting that fits"));
  flags.add(option::integer("--top", rows, 1, 10000, "Settings to show in the table (10)"));
  flags.add(
      option::integer("--measure", measured, 0, 100, "Time auto and the best N for real, over --steps steps (5) each"));
  for (const Option& option : machine_options(options, "Tune for")) flags.add(option);
  flags.add(options);
  if (!flags.parse(arguments)) return;
  if (options.placement) refuse("tune compares both placements; leave out --placement");
  if (options.zero) refuse("tune sweeps --shard-param-frac, which --zero {} fixes; leave it out", *options.zero);
  if (options.pp > 1) refuse("tune cannot rank the stages of --pp {} together; `spillway plan` shows each", options.pp);
  if (measured > 0 && !options.machine.empty()) {
    refuse("--measure runs on this machine, and --machine names another; leave out one of them");
  }

  const PreparedRun run(measured > 0 ? TimedRun::complete(options, kDefaultSteps) : options,
                        measured > 0 ? Blueprint::Purpose::kRun : Blueprint::Purpose::kPlan, notify);
  Blueprint& blueprint = *run.blueprint;
  Tuning tuning = tune(blueprint);
  if (!options.out.empty()) prepare_report_folder(options.out);
  if (measured > 0) measure_best(blueprint, run.data->training, tuning, measured);
  fmt::print("{}", json ? tuning_json(tuning) : tuning_text(tuning, rows));
  std::fflush(stdout);  // Or later notes land inside it, where both go to one file.
  if (options.out.empty()) return notify("--out FOLDER also writes a plot of speed against memory.");
  replace_file(options.out / "tune.svg", tuning_plot(tuning));
  notify(fmt::format("Wrote {}.", (options.out / "tune.svg").string()));
}

}  // namespace spillway

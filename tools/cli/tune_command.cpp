#include "optim/run/timed_run.h"
#include "optim/session/machine_profile.h"
#include "runtime/io/replace.h"
#include "tools/cli/commands.h"
#include "tools/cli/flags.h"
#include "tools/cli/own_ranks.h"
#include "tools/reports/report_folder.h"
#include "tools/tune/tuning.h"

namespace spillway {
namespace {

void report(const Tuning& tuning, bool json, int rows, const std::filesystem::path& out, const Notify& notify) {
  fmt::print("{}", json ? tuning_json(tuning) : tuning_text(tuning, rows));
  std::fflush(stdout);  // Or later notes land inside it, where both go to one file.
  if (out.empty()) return notify("--out FOLDER also writes a plot of speed against memory.");
  replace_file(out / "tune.svg", tuning_plot(tuning));
  notify(fmt::format("Wrote {}.", (out / "tune.svg").string()));
}

}  // namespace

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

  if (measured == 0) {
    const PreparedRun run(options, Blueprint::Purpose::kPlan, notify);
    const Tuning tuning = tune(*run.blueprint);
    if (!options.out.empty()) prepare_report_folder(options.out);
    return report(tuning, json, rows, options.out, notify);
  }
  options = TimedRun::complete(options, kDefaultSteps);
  const OwnRanks ranks(options, notify);
  const PreparedRun run(options, Blueprint::Purpose::kRun, ranks.notify, ranks.world.get());
  Tuning tuning = tune(*run.blueprint);
  if (!options.out.empty()) on_first_rank(*ranks.world, [&] { prepare_report_folder(options.out); });
  measure_best(*run.blueprint, run.data->training, tuning, measured);
  on_first_rank(*ranks.world, [&] { report(tuning, json, rows, options.out, notify); });
}

}  // namespace spillway

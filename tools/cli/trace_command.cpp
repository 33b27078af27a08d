#include "optim/run/plan_report.h"
#include "optim/run/timed_run.h"
#include "optim/run/traced.h"
#include "optim/session/machine_profile.h"
#include "runtime/base/printable.h"
#include "runtime/io/replace.h"
#include "tools/cli/commands.h"
#include "tools/cli/flags.h"
#include "tools/reports/report_folder.h"

namespace spillway {
namespace {

constexpr int64_t kDefaultSteps = 4;

void report(const Blueprint& blueprint, const Plan& plan, Trace trace, std::optional<Footprint> peaks) {
  const Settings& options = blueprint.options();
  TraceReport report = trace_report(blueprint, plan, std::move(trace));
  report.measured_peaks = peaks;
  fmt::print("{}", printable_lines(trace_text(report)));
  std::fflush(stdout);  // Or later notes land inside it, where both go to one file.
  if (options.out.empty()) return blueprint.notify()("--out FOLDER also writes a page and a Perfetto file.");
  const std::filesystem::path page = options.out / "trace.html";
  const std::filesystem::path perfetto = options.out / "trace.json";
  replace_file(page, trace_page(report));
  replace_file(perfetto, trace_perfetto(report));
  blueprint.notify()(fmt::format("Wrote {}, and {} for ui.perfetto.dev.", page.string(), perfetto.string()));
}

Plan announced_plan(const Blueprint& blueprint) {
  Plan plan = blueprint.plan();
  if (!blueprint.options().out.empty()) prepare_report_folder(blueprint.options().out);
  blueprint.notify()(plan_summary(blueprint, plan));
  return plan;
}

void measure(Blueprint& blueprint, const Dataset& data) {
  const SourceModel::Weights weights = blueprint.open_weights();
  const auto sequences = static_cast<int>(std::min<int64_t>(*blueprint.options().batch, data.sequences()));
  if (sequences < *blueprint.options().batch) {
    blueprint.notify()(fmt::format("warning: the data has only {} sequences, so the traced step is short of --batch {}",
                                   sequences, *blueprint.options().batch));
  }
  TimedRun run(blueprint, weights, data, announced_plan(blueprint), {.timed = true});
  std::string times;
  for (int64_t step = 1; step < *blueprint.options().steps; ++step) times += fmt::format(" {:.1f}", 1e3 * run.step());
  blueprint.notify()(fmt::format("Steps after the first, in ms:{}. Step {} is traced.", times, run.steps()));
  const Footprint peaks = run.peaks();
  report(blueprint, run.plan(), run.trace(), peaks);
}

}  // namespace

void trace_command(Arguments arguments, const Notify& notify) {
  Flags flags("trace",
              "Runs --steps steps (4) of `spillway train`, on random tokens if there is no --data, and shows where the "
              "memory and the time of the last one went. --out gets a page and a Perfetto file; no model is saved.");
  Settings options;
  for (const Option& option : machine_options(options, "Run nothing, and predict for")) flags.add(option);
  flags.add(options);
  if (!flags.parse(arguments)) return;
  if (options.machine.empty()) {
    const PreparedRun run(TimedRun::complete(options, kDefaultSteps), Blueprint::Purpose::kRun, notify);
    return measure(*run.blueprint, run.data->training);
  }
  const PreparedRun run(options, Blueprint::Purpose::kPlan, notify);
  const Blueprint& blueprint = *run.blueprint;
  const Plan plan = announced_plan(blueprint);
  if (options.pp > 1) notify("This shows the first stage of the pipeline; `spillway plan` shows each.");
  report(blueprint, plan, trace_step(plan), std::nullopt);
}

}  // namespace spillway

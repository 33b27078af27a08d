#include "runtime/io/replace.h"
#include "tools/cli/commands.h"
#include "tools/cli/run_flags.h"
#include "tools/reports/plan_report.h"
#include "tools/reports/report_folder.h"
#include "tools/reports/timed_run.h"
#include "tools/reports/trace_report.h"

namespace spillway {
namespace {

constexpr int64_t kDefaultSteps = 4;

void report(const Job& job, const Plan& plan, Trace trace, int sequences, std::optional<Footprint> peaks) {
  const RunOptions& options = job.options();
  const TraceReport report{.plan = plan,
                           .trace = std::move(trace),
                           .blocks = job.step().graph().blocks(),
                           .model = options.model,
                           .machine = job.machine(),
                           .budget = job.problem().budget,
                           .sequences = sequences,
                           .sequence_length = job.step().sequence_length(),
                           .measured_peaks = peaks};
  fmt::print("{}", trace_text(report));
  std::fflush(stdout);  // Or later notes land inside it, where both go to one file.
  if (options.out.empty()) return job.notify()("--out FOLDER also writes a page and a Perfetto file.");
  const std::filesystem::path page = options.out / "trace.html";
  const std::filesystem::path perfetto = options.out / "trace.json";
  replace_file(page, trace_page(report));
  replace_file(perfetto, trace_perfetto(report));
  job.notify()(fmt::format("Wrote {}, and {} for ui.perfetto.dev.", page.string(), perfetto.string()));
}

Plan announced_plan(const Job& job) {
  Plan plan = job.plan();
  if (!job.options().out.empty()) prepare_report_folder(job.options().out);
  job.notify()(plan_summary(job, plan));
  return plan;
}

void measure(Job& job) {
  const Job::Weights weights = job.open_weights();
  const Dataset data = job.open_data();
  const auto sequences = static_cast<int>(std::min<int64_t>(job.options().batch, data.sequences()));
  if (sequences < job.options().batch) {
    job.notify()(fmt::format("warning: the data has only {} sequences, so the traced step is short of --batch {}",
                             sequences, job.options().batch));
  }
  TimedRun run(job, weights, data, announced_plan(job), {.timed = true});
  std::string times;
  for (int64_t step = 1; step < *job.options().steps; ++step) times += fmt::format(" {:.1f}", 1e3 * run.step());
  job.notify()(fmt::format("Steps after the first, in ms:{}. Step {} is traced.", times, run.steps()));
  const Footprint peaks = run.peaks();
  report(job, run.plan(), run.trace(), sequences, peaks);
}

}  // namespace

void trace_command(Arguments arguments, const Notify& notify) {
  Flags flags("trace",
              "Runs --steps steps (4) of `spillway train`, on random tokens if there is no --data, and shows where the "
              "memory and the time of the last one went. --out gets a page and a Perfetto file; no model is saved.");
  RunOptions options;
  flags.text("--machine", "FILE|h100", options.machine,
             "Run nothing, and show the prediction for a profile from `spillway doctor` or the reference machine");
  add_run_flags(flags, options);
  if (!flags.parse(arguments)) return;
  if (options.machine.empty()) {
    Job job(TimedRun::complete(options, kDefaultSteps), Job::Purpose::kRun, notify);
    return measure(job);
  }
  const Job job(options, Job::Purpose::kPlan, notify);
  const Plan plan = announced_plan(job);
  if (options.pp > 1) notify("This shows the first stage of the pipeline; `spillway plan` shows each.");
  report(job, plan, trace_step(plan), options.batch, std::nullopt);
}

}  // namespace spillway

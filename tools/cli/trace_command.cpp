#include <utility>

#include "optim/run/plan_report.h"
#include "optim/run/timed_run.h"
#include "optim/run/traced.h"
#include "optim/session/machine_profile.h"
#include "runtime/base/printable.h"
#include "runtime/io/replace.h"
#include "tools/cli/commands.h"
#include "tools/cli/flags.h"
#include "tools/cli/own_ranks.h"
#include "tools/reports/report_folder.h"

namespace spillway {
namespace {

constexpr int64_t kDefaultSteps = 4;

// Of the ranks that are shown, in order.
struct Views {
  void add(const TraceReport& report, bool with_files) {
    if (rows.empty()) first_text = trace_text(report);
    rows.push_back(trace_ranks_part(report));
    pages.push_back(with_files ? trace_page_part(report) : "");
    events.push_back(with_files ? trace_perfetto_part(report) : "");
  }

  // From each rank's own view, to all of them on the first.
  void gather(World& world) {
    for (std::vector<std::string>* parts : {&rows, &pages, &events}) *parts = world.gather(parts->front());
  }

  void write(const std::filesystem::path& out, const Notify& notify) const {
    fmt::print("{}{}", rows.size() > 1 ? trace_ranks_text(rows) + "\nThe rest is of rank 0.\n" : "",
               printable_lines(first_text));
    std::fflush(stdout);  // Or later notes land inside it, where both go to one file.
    if (out.empty()) return notify("--out FOLDER also writes a page and a Perfetto file.");
    const std::filesystem::path page = out / "trace.html";
    const std::filesystem::path perfetto = out / "trace.json";
    replace_file(page, trace_page(pages));
    replace_file(perfetto, trace_perfetto(events));
    notify(fmt::format("Wrote {}, and {} for ui.perfetto.dev.", page.string(), perfetto.string()));
  }

  std::string first_text;
  std::vector<std::string> rows;
  std::vector<std::string> pages;
  std::vector<std::string> events;
};

Plan announced_plan(const Blueprint& blueprint, const std::filesystem::path& out) {
  Plan plan = blueprint.plan();
  if (!out.empty()) on_first_rank(blueprint.world(), [&] { prepare_report_folder(out); });
  blueprint.notify()(plan_summary(blueprint, plan));
  return plan;
}

void measure(Blueprint& blueprint, const Dataset& data, const std::filesystem::path& out) {
  const Settings& options = blueprint.options();
  const SourceModel::Weights weights = blueprint.open_weights();
  const auto sequences = static_cast<int>(std::min<int64_t>(*options.batch, data.sequences()));
  if (sequences < *options.batch) {
    blueprint.notify()(fmt::format("warning: the data has only {} sequences, so the traced step is short of --batch {}",
                                   sequences, *options.batch));
  }
  TimedRun run(blueprint, weights, data, announced_plan(blueprint, out), {.timed = true});
  std::string times;
  for (int64_t step = 1; step < *options.steps; ++step) times += fmt::format(" {:.1f}", 1e3 * run.step());
  blueprint.notify()(fmt::format("Steps after the first, in ms:{}. Step {} is traced.", times, run.steps()));
  const Footprint peaks = run.peaks();
  TraceReport report = trace_report(blueprint, run.plan(), run.trace());
  report.measured_peaks = peaks;
  Views views;
  views.add(report, !out.empty());
  views.gather(blueprint.world());
  on_first_rank(blueprint.world(), [&] { views.write(out, blueprint.notify()); });
}

// The ranks of a stage plan alike, so each stage's first stands for them.
void predict(const Settings& options, const std::filesystem::path& out, const Notify& notify) {
  PreparedRun run(options, Blueprint::Purpose::kPlan, notify);
  Views views;
  for (Settings& stage = run.settings; stage.planned_stage < stage.pp; ++stage.planned_stage) {
    if (stage.planned_stage > 0) {
      run.blueprint = std::make_unique<Blueprint>(
          stage, Blueprint::Purpose::kPlan, [](const std::string&) {}, nullptr, run.model);
    }
    const Plan plan = announced_plan(*run.blueprint, out);
    views.add(trace_report(*run.blueprint, plan, trace_step(plan)), !out.empty());
  }
  views.write(out, notify);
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
  // It is no run's folder, so a refusal must not offer to train into it.
  const std::filesystem::path out = std::exchange(options.out, {});
  if (!options.machine.empty()) return predict(options, out, notify);
  options = TimedRun::complete(options, kDefaultSteps);
  const OwnRanks ranks(options, notify);
  const PreparedRun run(options, Blueprint::Purpose::kRun, ranks.notify, ranks.world.get());
  measure(*run.blueprint, run.data->training, out);
}

}  // namespace spillway

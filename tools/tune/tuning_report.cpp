#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>

#include "runtime/base/printable.h"
#include "runtime/base/table.h"
#include "runtime/base/units.h"
#include "tools/tune/tuning.h"

namespace spillway {
namespace {

// "cheap", or "cheap to mlp" where the blocks differ.
std::string recomputation(const Placement& placement) {
  constexpr std::array<std::string_view, 5> kLevels = {"none", "cheap", "mlp", "products", "all"};
  const auto [least, most] = std::ranges::minmax(placement.blocks, {}, &ActivationPlan::recompute);
  const auto name = [&](const ActivationPlan& plan) { return kLevels[static_cast<int>(plan.recompute)]; };
  return least.recompute == most.recompute ? std::string(name(most)) : fmt::format("{} to {}", name(least), name(most));
}

std::string ms(double seconds) { return fmt::format("{:.1f} ms", 1e3 * seconds); }

Cells table_row(const Tuning& tuning, const std::string& rank, const Candidate& candidate) {
  const auto fraction = [&](double Fractions::*member) {
    return candidate.fractions ? fmt::format("{:g}", *candidate.fractions.*member) : "-";
  };
  Cells row = {rank,
               fraction(&Fractions::offload_optim),
               fraction(&Fractions::offload_param),
               fraction(&Fractions::shard_param),
               std::to_string(candidate.placement.micro_batch),
               recomputation(candidate.placement),
               format_bytes(candidate.footprint.device),
               format_bytes(candidate.footprint.host),
               ms(candidate.predicted_seconds)};
  if (tuning.automatic.measured_seconds) {
    if (!candidate.measured_seconds) return row;
    row.push_back(ms(*candidate.measured_seconds));
  }
  row.push_back(with_commas(std::llround(tuning.tokens_a_second(candidate))));
  return row;
}

std::string shard_text(const Tuning& tuning) {
  if (tuning.by_shard.empty()) return "";
  const bool measured =
      std::ranges::any_of(tuning.by_shard, [](const Candidate& each) { return each.measured_seconds.has_value(); });
  std::vector<Cells> table = {{"shard", "device", "predicted"}};
  if (measured) table[0].emplace_back("measured");
  for (const Candidate& candidate : tuning.by_shard) {
    const double shard = candidate.fractions->shard_param;
    if (!candidate.measured_seconds && std::fmod(shard, 0.25) != 0) continue;
    const char* name = !tuning.sharded || (shard > 0 && shard < 1) ? "" : (shard == 0 ? " (ZeRO-2)" : " (ZeRO-3)");
    Cells& row = table.emplace_back(Cells{fmt::format("{:g}{}", shard, name), format_bytes(candidate.footprint.device),
                                          ms(candidate.predicted_seconds)});
    if (candidate.measured_seconds) row.push_back(ms(*candidate.measured_seconds));
    if (!candidate.footprint.fits(tuning.budget)) row.emplace_back("does not fit");
  }
  return fmt::format("Row 1 along --shard-param-frac, with all else held\n{}\n", format_table(table));
}

std::string verdict(const Tuning& tuning) {
  if (tuning.sweep.ranked.empty()) return "No fractions fit these budgets. Use --placement auto, the default.\n";
  const Candidate& best = tuning.sweep.ranked.front();
  const double gain = 100 * (tuning.tokens_a_second(tuning.automatic) / tuning.tokens_a_second(best) - 1);
  return fmt::format(
      "Best static flags: {}\nAuto, the default, is {} {}.\n", best.fractions->flags(),
      std::abs(gain) < 0.5 ? "as fast" : fmt::format("{:.1f}% {}", std::abs(gain), gain > 0 ? "faster" : "slower"),
      best.measured_seconds ? "as measured" : "in the simulator");
}

nlohmann::ordered_json candidate_json(const Tuning& tuning, const Candidate& candidate) {
  nlohmann::ordered_json json = {{"flags", candidate.fractions ? candidate.fractions->flags() : "--placement auto"}};
  if (candidate.fractions) {
    json["offload_optim_frac"] = candidate.fractions->offload_optim;
    json["offload_param_frac"] = candidate.fractions->offload_param;
    json["shard_param_frac"] = candidate.fractions->shard_param;
  }
  json["micro_batch"] = candidate.placement.micro_batch;
  json["recompute"] = recomputation(candidate.placement);
  json["device_bytes"] = candidate.footprint.device;
  json["host_bytes"] = candidate.footprint.host;
  json["step_seconds"] = candidate.predicted_seconds;
  if (candidate.measured_seconds) json["measured_step_seconds"] = *candidate.measured_seconds;
  json["tokens_per_second"] = tuning.tokens_a_second(candidate);
  return json;
}

}  // namespace

std::string tuning_text(const Tuning& tuning, int rows) {
  std::vector<Cells> table = {
      {"", "optim", "param", "shard", "micro-batch", "recompute", "device", "host", "predicted"}};
  if (tuning.automatic.measured_seconds) table[0].emplace_back("measured");
  table[0].emplace_back("tokens/s");
  table.push_back(table_row(tuning, "auto", tuning.automatic));
  const std::vector<Candidate>& ranked = tuning.sweep.ranked;
  for (int i = 0; i < std::ssize(ranked) && (i < rows || ranked[i].measured_seconds); ++i) {
    table.push_back(table_row(tuning, std::to_string(i + 1), ranked[i]));
  }
  return fmt::format("Of {} settings, {} fit in {} on the device ({}) and {} on the host.\n\n{}\n{}{}",
                     tuning.sweep.tried, tuning.sweep.fitted, format_bytes(tuning.budget.device),
                     printable(tuning.machine), format_bytes(tuning.budget.host), format_table(table),
                     shard_text(tuning), verdict(tuning));
}

std::string tuning_json(const Tuning& tuning) {
  nlohmann::ordered_json json = {{"machine", tuning.machine},
                                 {"device_budget_bytes", tuning.budget.device},
                                 {"host_budget_bytes", tuning.budget.host},
                                 {"tried", tuning.sweep.tried},
                                 {"fitted", tuning.sweep.fitted},
                                 {"auto", candidate_json(tuning, tuning.automatic)},
                                 {"static", nlohmann::ordered_json::array()}};
  for (const Candidate& candidate : tuning.sweep.ranked) json["static"].push_back(candidate_json(tuning, candidate));
  json["by_shard"] = nlohmann::ordered_json::array();
  for (const Candidate& candidate : tuning.by_shard) {
    json["by_shard"].push_back(candidate_json(tuning, candidate));
    json["by_shard"].back()["fits"] = candidate.footprint.fits(tuning.budget);
  }
  return json.dump(2) + "\n";
}

}  // namespace spillway

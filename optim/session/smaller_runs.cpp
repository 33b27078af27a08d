#include "optim/session/smaller_runs.h"

#include <fmt/format.h>

#include <algorithm>
#include <map>

#include "optim/session/command_line.h"

namespace spillway {
namespace {

constexpr size_t kMostRuns = 2;
constexpr int64_t kLoraRank = 16;
constexpr int64_t kShortestSequence = 256;

// In each list, a later change loses more than all those before it.
using Changes = std::vector<std::function<void(Settings&)>>;

Changes operator+(Changes first, const Changes& second) {
  first.insert(first.end(), second.begin(), second.end());
  return first;
}

// These give a choice back to the planner, and train the same model.
Changes free_changes() {
  return {[](Settings& s) {
            if (s.placement == PolicyKind::kStatic) s.placement.reset();
            s.shard_param_frac = s.offload_optim_frac = s.offload_param_frac = s.offload_disk_frac = std::nullopt;
          },
          [](Settings& s) { s.prefetch.reset(); }, [](Settings& s) { s.keep_gathered = false; },
          [](Settings& s) { s.recompute = RecomputeChoice::kAuto; }, [](Settings& s) { s.chunk_size.reset(); },
          [](Settings& s) { s.zero.reset(); }, [](Settings& s) { s.layer_major.reset(); },
          // The planner does not choose it where it must not depend on the budgets.
          [](Settings& s) { s.micro_batch = s.deterministic || s.pp > 1 ? std::optional(1) : std::nullopt; }};
}

Changes smaller_states(const Settings& filled) {
  Changes changes;
  if (filled.precision == DType::kFp32) {
    changes.emplace_back([](Settings& s) { s.precision = DType::kBf16; });
  }
  if (filled.grad_dtype == DType::kFp32) {
    const DType type = filled.precision == DType::kFp16 ? DType::kFp16 : DType::kBf16;
    changes.emplace_back([type](Settings& s) { s.grad_dtype = type; });
  }
  if (filled.moments == Moments::kFp32) changes.emplace_back([](Settings& s) { s.moments = Moments::kBf16; });
  return changes + Changes{[](Settings& s) { s.moments = Moments::kInt8; },
                           [](Settings& s) { s.no_master_weights = true; }, [](Settings& s) { s.max_grad_norm = 0; }};
}

Changes adapters(const Settings& filled) {
  Changes codes = {[](Settings& s) { s.base_dtype = Codes::kNf4; }};
  if (filled.lora_rank > 0) return codes;
  if (filled.from_scratch) return {};
  return Changes{[](Settings& s) { s.lora_rank = kLoraRank; }} + codes;
}

Changes shorter_sequences(const Settings& filled) {
  Changes changes;
  for (int64_t length = filled.seq_len.value_or(0) / 2; length >= kShortestSequence; length /= 2) {
    changes.emplace_back([length](Settings& s) { s.seq_len = length; });
  }
  return changes;
}

class Chooser {
 public:
  Chooser(const Settings& asked, const std::function<bool(const Settings&)>& fits)
      : asked_(asked), fits_(fits), known_{{flags_for(asked), false}} {}

  // Starts from all the changes, and takes back each that is not needed, the most lossy first.
  std::optional<Settings> least_of(Changes changes) {
    if (!fits(changes)) return std::nullopt;
    for (auto index = std::ssize(changes) - 1; index >= 0; --index) {
      Changes fewer = changes;
      fewer.erase(fewer.begin() + index);
      if (fits(fewer)) changes = std::move(fewer);
    }
    return with(changes);
  }

 private:
  Settings with(const Changes& changes) const {
    Settings settings = asked_;
    for (const auto& change : changes) change(settings);
    return settings;
  }

  bool fits(const Changes& changes) {
    const Settings settings = with(changes);
    const auto [entry, is_new] = known_.try_emplace(flags_for(settings));
    if (is_new) entry->second = fits_(settings);
    return entry->second;
  }

  const Settings& asked_;
  const std::function<bool(const Settings&)>& fits_;
  std::map<std::vector<std::string>, bool> known_;
};

std::string name_in(const std::string& flag) { return flag.substr(0, flag.find(' ')); }

// "with --moments int8 and without --keep-gathered"
std::string difference(const std::vector<std::string>& before, const std::vector<std::string>& after) {
  std::string added;
  std::string dropped;
  for (const std::string& flag : after) {
    if (std::ranges::count(before, flag) == 0) added += " " + flag;
  }
  for (const std::string& flag : before) {
    if (std::ranges::count(after, name_in(flag), name_in) == 0) dropped += " " + name_in(flag);
  }
  if (added.empty()) return "without" + dropped;
  return "with" + added + (dropped.empty() ? "" : " and without" + dropped);
}

}  // namespace

std::vector<Settings> smaller_runs(const Settings& asked, const Settings& filled,
                                   const std::function<bool(const Settings&)>& fits) {
  Chooser chooser(asked, fits);
  if (const std::optional<Settings> same_model = chooser.least_of(free_changes())) return {*same_model};
  const Changes states = smaller_states(filled);
  const Changes lora = adapters(filled);
  const Changes shorter = shorter_sequences(filled);
  std::vector<Settings> runs;
  for (const Changes& changes : {states, lora, states + shorter, states + lora + shorter}) {
    const std::optional<Settings> run = chooser.least_of(free_changes() + changes);
    if (run && std::ranges::count(runs, flags_for(*run), flags_for) == 0) runs.push_back(*run);
    if (runs.size() == kMostRuns) break;
  }
  return runs;
}

std::string describe_smaller_runs(const Settings& asked, const std::vector<Settings>& runs, std::string_view command) {
  std::string text;
  for (const Settings& run : runs) {
    const std::vector<std::string> flags = flags_for(run);
    text += fmt::format("\n{} {}", text.empty() ? "It fits the present budgets" : "or",
                        difference(flags_for(asked), flags));
    if (!command.empty()) text += fmt::format(":\n  spillway {} {}", command, fmt::join(flags, " "));
  }
  return text;
}

}  // namespace spillway

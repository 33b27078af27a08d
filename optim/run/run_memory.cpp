#include "optim/run/run_memory.h"

#include "optim/run/loader.h"
#include "optim/session/setting_table.h"

namespace spillway {
namespace {

std::string recorded(const RunSettings& earlier, const std::string& key) {
  return earlier.contains(key) ? earlier.at(key) : "";
}

std::string hub_request(const Settings& given) { return given.model + "@" + given.revision; }

std::string start_path(const Settings& given) {
  std::error_code ignored;
  return std::filesystem::weakly_canonical(std::filesystem::absolute(given.init_from, ignored), ignored);
}

}  // namespace

Settings with_earlier_choices(Settings given, const RunSettings& earlier) {
  for (const Setting& setting : setting_table(given)) {
    const std::string key = setting.key();
    if ((key == "seq-len" || key == "batch") && setting.option.show() == kLeftOut && earlier.contains(key)) {
      setting.option.read(earlier.at(key));
    }
  }
  given.template_date = recorded(earlier, "template-date");
  if (recorded(earlier, "hub-request") == hub_request(given)) given.revision = recorded(earlier, "hub-commit");
  return given;
}

RunSettings choices_to_keep(const Settings& given, const Blueprint& blueprint, const RunSettings& earlier) {
  RunSettings kept = {
      {"template-date", blueprint.options().template_date},
      {"hub-commit", blueprint.model().revision()},
      {"hub-request", blueprint.model().revision().empty() ? "" : hub_request(given)},
      {"init-from-folder", given.init_from.empty() ? recorded(earlier, "init-from-folder") : start_path(given)}};
  std::erase_if(kept, [](const auto& entry) { return entry.second.empty(); });
  return kept;
}

std::string start_identity(const Settings& given, const RunSettings& earlier, bool has_ended) {
  std::string before = recorded(earlier, "init-from");
  if (given.init_from.empty()) return before.empty() || has_ended ? kLeftOut : before;
  const bool same_folder = !before.empty() && recorded(earlier, "init-from-folder") == start_path(given);
  if (same_folder && !has_ended) return before;
  try {
    return identity_of_start(given.init_from);
  } catch (const Refusal&) {
    if (!same_folder && (earlier.empty() || !before.empty())) throw;
    return before.empty() ? "a checkpoint that is gone" : before;
  }
}

}  // namespace spillway

#include "optim/session/command_line.h"

#include <fmt/format.h>

#include <algorithm>
#include <cctype>
#include <cstring>

#include "optim/session/setting_table.h"
#include "runtime/base/units.h"

namespace spillway {
namespace {

std::string shell_word(const std::string& text) {
  const auto is_plain = [](unsigned char c) { return std::isalnum(c) != 0 || std::strchr("+,-./:=@_", c) != nullptr; };
  if (!text.empty() && std::ranges::all_of(text, is_plain)) return text;
  // Only this form of quotes can spell a character that would act on the terminal.
  const bool escapes = std::ranges::any_of(text, [](unsigned char c) { return std::iscntrl(c) != 0; });
  std::string word = escapes ? "$'" : "'";
  for (const char c : text) {
    if (escapes && !is_plain(c)) {
      word += fmt::format("\\x{:02x}", static_cast<unsigned char>(c));
    } else {
      word += c == '\'' ? R"('\'')" : std::string(1, c);
    }
  }
  return word + "'";
}

std::string exact_size(int64_t bytes) {
  if (bytes % kGiB == 0) return fmt::format("{}GiB", bytes / kGiB);
  return bytes % kMiB == 0 ? format_bytes_flag(bytes) : std::to_string(bytes);
}

// A repeated option shows its values sorted and run together, which cannot be taken apart again.
std::vector<std::string> values_of(const Option& option, const Settings& settings) {
  const std::map<std::string, std::vector<std::string>> lists = {
      {"--freeze", settings.freeze},
      {"--data", settings.data},
      {"--lora-target", settings.lora_target},
      {"--lora-modules-to-save", settings.lora_modules_to_save},
      {"--track", settings.track},
      {"--allow-change", settings.allow_change},
      {"--eval-data", settings.eval_data}};
  if (lists.contains(option.name)) return lists.at(option.name);
  return {option.placeholder == "SIZE" ? exact_size(std::stoll(option.show())) : option.show()};
}

}  // namespace

std::vector<std::string> flags_for(Settings settings) {
  const std::map<std::string, std::string> defaults = shown_settings({}, Constancy::kFree);
  std::vector<std::string> flags;
  for (const Setting& setting : setting_table(settings)) {
    const Option& option = setting.option;
    if (option.show() == defaults.at(setting.key())) continue;
    if (option.kind == Option::Kind::kToggle) {
      flags.push_back(option.name);
      continue;
    }
    for (const std::string& value : values_of(option, settings)) flags.push_back(option.name + " " + shell_word(value));
  }
  if (!settings.machine.empty()) flags.push_back("--machine " + shell_word(settings.machine));
  if (settings.machine_memory) flags.push_back("--machine-memory " + exact_size(*settings.machine_memory));
  return flags;
}

}  // namespace spillway

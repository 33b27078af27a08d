#include "tools/cli/flags.h"

#include <CLI/CLI.hpp>
#include <set>

#include "optim/data/text_input.h"
#include "optim/session/setting_table.h"
#include "runtime/base/units.h"

namespace spillway {
namespace {

// As UTF-8 with \n line ends, however it was saved.
std::string read_config(const std::string& path) {
  std::string text = data::read_as_utf8(path, kMiB);
  std::ranges::replace(text, '\r', '\n');
  return text;
}

// Drops comments and puts each array on one line. CLI11 takes a # within quotes for a comment, and cannot read an array
// whose first line is bare.
std::string plain_lines(std::string_view text) {
  std::string kept;
  char within = 0;  // A quote or a comment, by the character that opened it.
  int brackets = 0;
  for (const char letter : text) {
    if (letter == '\n' || (letter == within && within != '#')) {
      within = 0;
    } else if (within == 0 && (letter == '"' || letter == '\'' || letter == '#')) {
      within = letter;
    }
    if (within == 0) brackets += (letter == '[' ? 1 : 0) - (letter == ']' ? 1 : 0);
    if (within != '#' && (letter != '\n' || brackets <= 0)) kept += letter;
  }
  return kept;
}

// Other trainers' configs would be misread as keys that nobody wrote.
void require_toml(const std::filesystem::path& path, const std::string& text) {
  std::istringstream lines(plain_lines(text));
  std::string first;
  while (first.empty() && std::getline(lines >> std::ws, first)) first.resize(std::min(first.size(), first.find('=')));
  if (first.starts_with('{') || first.starts_with("---") || first.find(':') != std::string::npos) {
    refuse(
        "{} is YAML or JSON, and --config takes TOML, with lines such as `lr = 1e-4`. docs/migrating.md has our names "
        "for the settings of axolotl, TRL and DeepSpeed",
        path.string());
  }
}

}  // namespace

struct Flags::State {
  // Gives each flag that the command line left out its value from the file.
  void apply_config() {
    const std::string content = read_config(config);
    require_toml(config, content);
    std::istringstream text{plain_lines(content)};
    CLI::ConfigTOML toml;
    toml.comment('\0');
    std::set<std::string> seen;
    for (const CLI::ConfigItem& item : toml.from_config(text)) {
      if (item.name == "++" || item.name == "--") continue;  // A table begins or ends. Tables only group the keys.
      std::string name = "--" + item.name;
      std::ranges::replace(name, '_', '-');
      CLI::Option* option = name == "--config" || name == "--help" ? nullptr : app.get_option_no_throw(name);
      if (option == nullptr) refuse("{}: there is no key '{}'.{}", config, item.name, advice_on(name, names));
      if (!seen.insert(name).second || (item.inputs.size() > 1 && option->get_expected_max() <= 1)) {
        refuse("{}: '{}' is given more than one value; keep one", config, item.name);
      }
      if (option->count() > 0) continue;
      try {
        option->add_result(item.inputs)->run_callback();
      } catch (const std::runtime_error& error) {
        refuse("{}: {}", config, error.what());
      }
    }
  }

  CLI::App app;
  std::string heading = "Options";
  std::vector<std::string> names;
  std::string config;
};

Flags::Flags(const std::string& command, const std::string& description) : state_(std::make_unique<State>()) {
  CLI::App& app = state_->app;
  app.name("spillway " + command)->description(description)->allow_extras();
  app.get_formatter()->column_width(36);
  add(option::text("--config", "FILE", state_->config,
                   "A TOML file of these flags, without their dashes; the command line wins"));
}

Flags::~Flags() = default;

void Flags::group(const std::string& heading) { state_->heading = heading; }

void Flags::add(const Option& option) {
  state_->names.push_back(option.name);
  const auto read = [option](const std::string& given) {
    try {
      option.read(given);
    } catch (const Refusal& refusal) {
      refuse("{}: {}", option.name, refusal.what());
    }
  };
  CLI::App& app = state_->app;
  CLI::Option* added = nullptr;
  if (option.kind == Option::Kind::kToggle) {
    added = app.add_flag(option.name)->description(option.help)->each([read](const std::string& given) {
      bool on = false;
      read(!CLI::detail::lexical_cast(given, on) ? given : (on ? "true" : "false"));
    });
  } else if (option.kind == Option::Kind::kRepeated) {
    added = app.add_option_function<std::vector<std::string>>(
        option.name, [read](const std::vector<std::string>& all) { std::ranges::for_each(all, read); }, option.help);
  } else {
    added = app.add_option_function<std::string>(option.name, read, option.help);
    if (option.name.starts_with("-")) added->take_last();
  }
  added->type_name(option.placeholder)->group(state_->heading);
}

void Flags::add(Settings& settings) {
  for (const Setting& setting : setting_table(settings)) {
    group(setting.group);
    add(setting.option);
  }
}

bool Flags::parse(std::span<const std::string> arguments) {
  CLI::App& app = state_->app;
  try {
    app.parse(std::vector(arguments.rbegin(), arguments.rend()));
  } catch (const CLI::CallForHelp&) {
    fmt::print("{}", app.help());
    return false;
  } catch (const CLI::Error& error) {
    refuse("{}; see `{} --help`", error.what(), app.get_name());
  }
  if (const std::vector<std::string> extras = app.remaining(); !extras.empty()) {
    const std::string name = extras[0].substr(0, extras[0].find('='));
    refuse("`{0}` does not take '{1}'.{2} See `{0} --help`", app.get_name(), name, advice_on(name, state_->names));
  }
  if (!state_->config.empty()) state_->apply_config();
  return true;
}

}  // namespace spillway

#include "tools/cli/flags.h"

#include <CLI/CLI.hpp>
#include <charconv>
#include <numeric>
#include <set>

#include "optim/data/text_input.h"
#include "runtime/base/units.h"
#include "runtime/io/file.h"

namespace spillway {
namespace {

size_t edit_distance(const std::string& a, const std::string& b) {
  std::vector<size_t> row(b.size() + 1);
  std::iota(row.begin(), row.end(), 0);
  for (const char letter : a) {
    size_t diagonal = row[0]++;
    for (size_t j = 0; j < b.size(); ++j) {
      diagonal = std::exchange(row[j + 1], std::min({row[j + 1] + 1, row[j] + 1, diagonal + (letter == b[j] ? 0 : 1)}));
    }
  }
  return row.back();
}

template <class T>
std::optional<T> whole_number(std::string text) {
  std::erase(text, '_');  // TOML groups digits with these.
  T value{};
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value);
  return error == std::errc() && end == text.data() + text.size() ? std::optional(value) : std::nullopt;
}

// As UTF-8 with \n line ends, however it was saved.
std::string read_config(const std::string& path) {
  const data::File file = data::File::open(path);
  require_small_file(path, file.size(), kMiB);
  data::TextInput input(file);
  std::string text;
  for (std::string more; !(more = input.next()).empty();) text += more;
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

}  // namespace

std::string suggestion(const std::string& mistyped, std::span<const std::string> known) {
  constexpr size_t kLongest = 100;
  if (known.empty() || mistyped.size() > kLongest) return "";
  const std::string& nearest =
      *std::ranges::min_element(known, {}, [&](const auto& word) { return edit_distance(mistyped, word); });
  return edit_distance(mistyped, nearest) <= std::max<size_t>(2, mistyped.size() / 3)
             ? fmt::format(" Did you mean {}?", nearest)
             : "";
}

struct Flags::State {
  // Gives each flag that the command line left out its value from the file.
  void apply_config() {
    std::istringstream text{plain_lines(read_config(config))};
    CLI::ConfigTOML toml;
    toml.comment('\0');
    std::set<std::string> seen;
    for (const CLI::ConfigItem& item : toml.from_config(text)) {
      if (item.name == "++" || item.name == "--") continue;  // A table begins or ends. Tables only group the keys.
      std::string name = "--" + item.name;
      std::ranges::replace(name, '_', '-');
      CLI::Option* option = name == "--config" || name == "--help" ? nullptr : app.get_option_no_throw(name);
      if (option == nullptr) refuse("{}: there is no key '{}'.{}", config, item.name, suggestion(name, names));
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
  text("--config", "FILE", state_->config, "A TOML file of these flags, without their dashes; the command line wins");
}

Flags::~Flags() = default;

void Flags::group(const std::string& heading) { state_->heading = heading; }

void Flags::toggle(const std::string& name, bool& target, const std::string& help) {
  state_->names.push_back(name);
  state_->app.add_flag(name, target, help)->group(state_->heading);
}

void Flags::value(const std::string& name, const std::string& placeholder, const std::string& help, Reader read) {
  state_->names.push_back(name);
  const auto named_read = [name, read = std::move(read)](const std::string& given) {
    try {
      read(given);
    } catch (const Refusal& refusal) {
      refuse("{}: {}", name, refusal.what());
    }
  };
  CLI::Option* option = state_->app.add_option_function<std::string>(name, named_read, help);
  option->type_name(placeholder)->group(state_->heading);
  if (name.starts_with("-")) option->take_last();
}

void Flags::repeated(const std::string& name, const std::string& placeholder, const std::string& help,
                     std::vector<std::string>& target) {
  state_->names.push_back(name);
  state_->app.add_option(name, target, help)->type_name(placeholder)->group(state_->heading);
}

void Flags::size(const std::string& name, std::optional<int64_t>& target, const std::string& help) {
  value(name, "SIZE", help, [&target](const std::string& given) { target = parse_bytes(given); });
}

int64_t Flags::read_integer(const std::string& text, int64_t least, int64_t most) {
  const std::optional<int64_t> value = whole_number<int64_t>(text);
  if (!value || *value < least || *value > most) refuse("'{}' is not a whole number from {} to {}", text, least, most);
  return *value;
}

double Flags::read_number(const std::string& text, double least, double most) {
  const std::optional<double> value = whole_number<double>(text);
  if (!value || !(*value >= least && *value <= most))
    refuse("'{}' is not a number from {:g} to {:g}", text, least, most);
  return *value;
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
    refuse("`{0}` does not take '{1}'.{2} See `{0} --help`", app.get_name(), name, suggestion(name, state_->names));
  }
  if (!state_->config.empty()) state_->apply_config();
  return true;
}

}  // namespace spillway

#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <algorithm>

#include "optim/session/setting_table.h"
#include "runtime/ranks/job/launcher.h"
#include "tools/python/native/bindings.h"

namespace spillway::python {
namespace {

using Words = std::vector<std::pair<std::string, std::vector<std::string>>>;

std::string keyword_of(const Setting& setting) {
  std::string keyword = setting.key();
  std::ranges::replace(keyword, '-', '_');
  return keyword;
}

[[noreturn]] void refuse_unknown(const std::string& keyword, const std::vector<Setting>& table) {
  std::vector<std::string> flags;
  flags.reserve(table.size());
  for (const Setting& setting : table) flags.push_back(setting.option.name);
  std::string flag = "--" + keyword;
  std::ranges::replace(flag, '_', '-');
  std::string advice = advice_on(flag, flags);
  if (const size_t begin = advice.find("--"); begin != std::string::npos) {
    const size_t end = std::min(advice.size(), advice.find_first_of(" ;?.", begin));
    std::replace(advice.begin() + static_cast<int64_t>(begin), advice.begin() + static_cast<int64_t>(end), '-', '_');
    advice.erase(begin, 2);
  }
  refuse("there is no keyword '{}'.{}", keyword, advice);
}

void read(const Option& option, const std::vector<std::string>& values) {
  if (option.kind != Option::Kind::kRepeated && values.size() != 1) refuse("give one value, not a list");
  if (option.kind == Option::Kind::kToggle && values[0] != "true" && values[0] != "false") {
    refuse("'{}' is neither True nor False", values[0]);
  }
  std::ranges::for_each(values, option.read);
}

void read_settings(Settings* place, const Words& words, bool for_loop) {
  Settings settings;
  const std::vector<Setting> table = setting_table(settings);
  for (const auto& [keyword, values] : words) {
    const auto setting = std::ranges::find(table, keyword, keyword_of);
    if (setting == table.end()) refuse_unknown(keyword, table);
    if (setting->of_loop && !for_loop) {
      refuse("'{}' belongs to the loop of spillway.train(); with a Session, your own loop decides that", keyword);
    }
    try {
      read(setting->option, values);
    } catch (const Refusal& refusal) {
      refuse("{}: {}", keyword, refusal.what());
    }
  }
  new (place) Settings(std::move(settings));
}

// The package starts its ranks itself, and joins no launcher's job.
int ranks_to_start(const Settings& settings) {
  if (settings.nproc) return *settings.nproc;
  const std::optional<Launcher> launcher = find_launcher();
  const std::optional<ForeignLauncher> foreign = find_foreign_launcher();
  if (!foreign && (!launcher || launcher->size == 1)) return 1;
  refuse(
      "{} has started {} processes, and each would train alone. Start one and give it nproc, or give nproc=1 if they "
      "are meant to",
      foreign ? foreign->name : "mpirun or srun", foreign ? foreign->size : launcher->size);
}

nb::list describe_settings() {
  Settings any;
  nb::list rows;
  for (const Setting& setting : setting_table(any)) {
    const Option& option = setting.option;
    rows.append(nb::make_tuple(keyword_of(setting), option.kind == Option::Kind::kToggle ? "" : option.placeholder,
                               option.kind == Option::Kind::kRepeated, setting.of_loop));
  }
  return rows;
}

}  // namespace

void bind_settings(nb::module_& module) {
  nb::class_<Settings>(module, "Settings")
      .def("__init__", read_settings, nb::arg("words"), nb::arg("for_loop"))
      .def("ranks_to_start", ranks_to_start);
  module.def("describe_settings", describe_settings);
}

}  // namespace spillway::python

#include "tests/end_to_end/program_run.h"

#include <iterator>
#include <sstream>

#include "tests/support/command.h"

namespace spillway::test {

Words words(const std::string& text) {
  std::istringstream in(text);
  return {std::istream_iterator<std::string>(in), std::istream_iterator<std::string>()};
}

ProgramRun run_in(const ScratchFolder& folder, Words arguments, const ProgramSetting& setting) {
  arguments.insert(arguments.begin(), program_path().string());
  Words environment = setting.environment;  // The first of a name wins.
  environment.push_back("SPILLWAY_CACHE=" + (folder / "cache").string());
  environment.emplace_back("HF_HUB_OFFLINE=1");
  const Outcome outcome =
      Command(arguments, environment, {.folder = folder.path(), .errors_apart = true, .one_cpu = setting.one_cpu})
          .wait();
  return {outcome.status, outcome.output, outcome.errors, outcome.peak_bytes};
}

std::vector<Json> step_lines(const std::filesystem::path& metrics) {
  std::vector<Json> lines;
  std::istringstream in(read_file(metrics));
  for (std::string line; std::getline(in, line);) {
    const Json json = Json::parse(line, metrics.string());
    if (json["loss"].exists()) lines.push_back(json);
  }
  return lines;
}

}  // namespace spillway::test

#include "optim/data/source.h"

#include <algorithm>
#include <cctype>
#include <map>
#include <sstream>

#include "optim/data/hub.h"
#include "optim/data/python.h"
#include "runtime/base/option.h"
#include "runtime/base/printable.h"

namespace spillway::data {
namespace {

namespace fs = std::filesystem;

bool is_there(const std::string& path) {
  std::error_code ignored;
  return fs::exists(fs::symlink_status(path, ignored));
}

// Takes the ",key=value" parts off the end of `place`.
std::map<std::string, std::string> take_choices(std::string& place) {
  static const std::vector<std::string> kKeys = {"weight", "split", "config", "revision"};
  const std::string shown = printable(place);
  std::map<std::string, std::string> choices;
  for (size_t comma; !is_there(place) && (comma = place.rfind(',')) != place.npos; place.resize(comma)) {
    const size_t equals = place.find('=', comma);
    if (equals == place.npos) break;
    const std::string key = place.substr(comma + 1, equals - comma - 1);
    if (std::ranges::find(kKeys, key) == kKeys.end()) {
      refuse("{} does not exist, and '{}' is not weight, split, config or revision.{}", shown, printable(key),
             suggestion(key, kKeys));
    }
    if (equals + 1 == place.size() || !choices.emplace(key, place.substr(equals + 1)).second) {
      refuse("{} must give {} one value", shown, key);
    }
  }
  return choices;
}

double weight_of(const std::string& text, const std::string& name) {
  try {
    return option::detail::read_number(text, 1e-6, 1e4);
  } catch (const Refusal& refusal) {
    refuse("the weight of {}: {}", name, refusal.what());
  }
}

// A mistyped path is not sent to the hub.
bool names_hub_data(const std::string& place) {
  const size_t slash = place.find('/');
  if (!is_hub_name(place) || slash == place.npos || is_there(place.substr(0, slash))) return false;
  const std::string extension = lower_case_extension(place);
  constexpr std::string_view kOfFiles[] = {".jsonl", ".json",    ".ndjson", ".txt", ".csv", ".tsv", ".parquet",
                                           ".arrow", ".feather", ".tokens", ".gz",  ".zst", ".xz",  ".bz2"};
  return std::ranges::find(kOfFiles, extension) == std::end(kOfFiles);
}

}  // namespace

std::string lower_case_extension(const fs::path& path) {
  std::string extension = path.extension();
  for (char& c : extension) c = static_cast<char>(std::tolower(static_cast<unsigned char>(c)));
  return extension;
}

Source find_source(const std::string& given, bool for_evaluation, const Notify& notify) {
  std::string place = given;
  std::map<std::string, std::string> choices = take_choices(place);
  Source source{.name = printable(place)};
  if (const auto weight = choices.extract("weight")) source.weight = weight_of(weight.mapped(), source.name);

  std::error_code ignored;
  const bool is_folder = fs::is_directory(place, ignored);
  if (!is_folder && !names_hub_data(place)) {
    const File file = File::open(place);
    if (!choices.empty()) refuse("{} is one file, and has no {}; leave that out", source.name, choices.begin()->first);
    source.files = {file.path()};
    return source;
  }
  if (is_folder && choices.contains("revision")) refuse("{} is a folder, and has no revision", source.name);
  Python python({}, notify);
  python.send("files",
              {place, for_evaluation ? "evaluate" : "train", choices["split"], choices["config"], choices["revision"]});
  std::istringstream paths(python.receive());
  for (std::string path; std::getline(paths, path, '\0');) source.files.emplace_back(path);
  return source;
}

}  // namespace spillway::data

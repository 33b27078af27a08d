#include "runtime/io/choice_cache.h"

#include <nlohmann/json.hpp>

#include "runtime/base/error.h"
#include "runtime/io/json.h"
#include "runtime/io/replace.h"

namespace spillway {
namespace {

std::map<std::string, std::string> read_choices(const std::filesystem::path& file) {
  try {
    std::map<std::string, std::string> choices;
    const Json json = Json::read(file);
    for (const std::string& question : json.keys()) choices[question] = json[question].text();
    return choices;
  } catch (const Error&) {
    return {};
  }
}

}  // namespace

ChoiceCache::ChoiceCache(std::filesystem::path file) : file_(std::move(file)), stored_(read_choices(file_)) {}

ChoiceCache::~ChoiceCache() {
  if (added_.empty() || file_.empty()) return;
  try {
    added_.merge(read_choices(file_));
    std::filesystem::create_directories(file_.parent_path());
    replace_file(file_, nlohmann::json(added_).dump(0) + "\n");
  } catch (const std::exception&) {
    return;  // The next run measures again.
  }
}

std::string ChoiceCache::find(const std::string& question) const {
  const auto found = stored_.find(question);
  return found == stored_.end() ? "" : found->second;
}

}  // namespace spillway

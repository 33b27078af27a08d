#include "optim/data/hub.h"

#include <algorithm>
#include <cctype>

#include "optim/data/python.h"
#include "runtime/base/printable.h"

namespace spillway {
namespace {

bool is_commit(const std::string& revision) {
  return revision.size() == 40 && revision.find_first_not_of("0123456789abcdef") == revision.npos;
}

}  // namespace

bool is_hub_name(const std::string& name) {
  const auto allowed = [](unsigned char c) { return std::isalnum(c) || c == '-' || c == '_' || c == '.' || c == '/'; };
  return !name.empty() && std::ranges::all_of(name, allowed) && std::ranges::count(name, '/') <= 1 &&
         name.front() != '.' && name.front() != '/' && name.back() != '/' && name.find("..") == name.npos;
}

ResolvedModel resolve_model(const std::string& folder_or_hub_name, const std::string& revision, bool with_weights,
                            const Notify& notify) {
  const std::string shown = printable(folder_or_hub_name);
  std::error_code ignored;
  if (std::filesystem::is_directory(folder_or_hub_name, ignored)) {
    // A run that began on the hub brings its commit along when it resumes from a copy of the model.
    if (!revision.empty() && !is_commit(revision)) {
      refuse("--revision chooses among the versions of a hub model, but '{}' is a folder; leave it out", shown);
    }
    return {folder_or_hub_name};
  }
  if (std::filesystem::exists(folder_or_hub_name, ignored)) {
    refuse("the model '{}' is a file; name the folder that holds config.json", shown);
  }
  if (!is_hub_name(folder_or_hub_name)) {
    refuse("the model '{}' is neither a folder nor a hub name such as Qwen/Qwen3-8B; check the path", shown);
  }
  data::Python python({.model_folder = folder_or_hub_name}, notify);
  python.send("download", {with_weights ? "weights" : "configs", revision});
  const std::filesystem::path snapshot = python.receive();
  return {snapshot, snapshot.filename()};
}

}  // namespace spillway

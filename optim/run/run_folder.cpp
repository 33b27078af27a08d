#include "optim/run/run_folder.h"

#include <nlohmann/json.hpp>

#include "optim/session/setting_table.h"
#include "runtime/io/json.h"
#include "runtime/io/replace.h"

namespace spillway {
namespace {

namespace fs = std::filesystem;

// With the flags that may change on a resume, but that ask for another result.
RunSettings whole_request(RunSettings settings, const Settings& options) {
  const RunSettings all = shown_settings(options, Constancy::kFree);
  for (const char* name : {"steps", "epochs", "export-dtype"}) settings[name] = all.at(name);
  return settings;
}

}  // namespace

RunFolder::RunFolder(fs::path path) : path_(std::move(path)) {
  if (path_.empty()) refuse("--out is needed: the folder for the run's metrics and results");
}

void RunFolder::claim() {
  std::error_code absent;
  if (!fs::exists(path_, absent)) return;
  if (!fs::is_directory(path_)) refuse("--out {} is a file; name a folder instead", path_.string());
  lock();
}

void RunFolder::lock() {
  lock_ = File::open_folder(path_);
  if (!lock_->try_lock()) refuse("another run is using --out {}; stop it, or choose another folder", path_.string());
}

void RunFolder::clear_leftovers() const {
  if (!lock_) return;
  checkpoints().clear_leftovers();
  const StagedFolder unused(final_model());  // Staging clears what a killed export left.
}

void RunFolder::create() {
  if (lock_) return;
  std::error_code error;
  fs::create_directories(path_, error);
  if (error) refuse("cannot make --out {}: {}; choose another folder", path_.string(), error.message());
  lock();
  if (fs::exists(metrics())) refuse("another run has just used --out {}; choose another folder", path_.string());
}

bool RunFolder::holds_finished(const RunSettings& settings, const Settings& options) const {
  if (!lock_ || !fs::exists(marker()) || !fs::exists(final_model())) return false;
  const Json recorded = Json::read(marker());
  RunSettings before;
  for (const std::string& name : recorded.keys()) before[name] = recorded[name].text();
  const RunSettings now = whole_request(settings, options);
  const std::vector<std::string> changed = changed_settings(before, now);
  if (!changed.empty() && checkpoints().steps().empty()) {
    refuse("{} holds a finished run, where {}, and no checkpoint to go on from; choose another --out", path_.string(),
           describe_change(changed.front(), before, now));
  }
  return changed.empty();
}

void RunFolder::mark_unfinished() const { fs::remove(marker()); }

void RunFolder::mark_finished(const RunSettings& settings, const Settings& options) const {
  replace_file(marker(), nlohmann::json(whole_request(settings, options)).dump(2) + "\n");
}

}  // namespace spillway

#include "optim/run/run_lock.h"

#include <chrono>
#include <optional>
#include <thread>

#include "runtime/io/replace.h"

namespace spillway {
namespace {

namespace fs = std::filesystem;

constexpr const char* kLockFile = ".spillway-lock";
constexpr const char* kStopFile = ".spillway-stop";

LockFile take(const fs::path& folder) {
  if (std::optional<LockFile> lock = LockFile::try_take(folder / kLockFile)) return std::move(*lock);
  refuse("another run is using --out {0}; end it with `spillway stop {0}`, or choose another folder", folder.string());
}

bool is_held(const fs::path& folder) {
  std::error_code absent;
  return fs::exists(folder / kLockFile, absent) && !LockFile::try_take(folder / kLockFile);
}

}  // namespace

RunLock::RunLock(const fs::path& folder) : folder_(folder), lock_(take(folder)) { fs::remove(folder_ / kStopFile); }

RunLock::~RunLock() {
  std::error_code ignored;
  fs::remove(folder_ / kStopFile, ignored);
}

bool RunLock::stop_requested() const {
  std::error_code absent;
  return fs::exists(folder_ / kStopFile, absent);
}

void stop_run(const fs::path& folder, const Notify& notify) {
  if (!is_held(folder)) refuse("no run is using {}; name the folder that is its --out", folder.string());
  replace_file(folder / kStopFile, "");
  notify("Waiting for the run to end its step and save.");
  while (is_held(folder)) std::this_thread::sleep_for(std::chrono::milliseconds(100));
  std::error_code absent;
  fs::remove(folder / kStopFile, absent);
  notify("The run has ended.");
}

}  // namespace spillway

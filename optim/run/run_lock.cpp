#include "optim/run/run_lock.h"

#include <chrono>
#include <optional>
#include <random>
#include <thread>

namespace spillway {
namespace {

namespace fs = std::filesystem;

constexpr const char* kLockFile = ".spillway-lock";
constexpr const char* kStopFile = ".spillway-stop";

// A holder removes the file as it leaves, so a lock may be won on one that has just lost its name. A mark tells.
std::optional<File> try_to_take(const fs::path& path) {
  const std::string mark = fmt::format("{:08x}\n", std::random_device()());
  for (;;) {
    File file = File::open_lock(path);
    if (!file.try_lock()) return std::nullopt;
    file.resize(0);
    file.write(0, std::as_bytes(std::span(mark)));
    std::error_code absent;
    if (fs::exists(path, absent) && read_text(path, std::ssize(mark)) == mark) return file;
  }
}

File take(const fs::path& folder) {
  try {
    if (std::optional<File> file = try_to_take(folder / kLockFile)) return std::move(*file);
  } catch (const Error& error) {
    refuse("{}; choose another --out", error.what());
  }
  refuse("another run is using --out {0}; end it with `spillway stop {0}`, or choose another folder", folder.string());
}

bool is_held(const fs::path& folder) {
  std::error_code absent;
  if (!fs::exists(folder / kLockFile, absent)) return false;
  const std::optional<File> free = try_to_take(folder / kLockFile);
  if (free) fs::remove(folder / kLockFile, absent);
  return !free;
}

}  // namespace

RunLock::RunLock(const fs::path& folder) : folder_(folder), file_(take(folder)) { fs::remove(folder_ / kStopFile); }

RunLock::~RunLock() {
  std::error_code ignored;
  fs::remove(folder_ / kStopFile, ignored);
  fs::remove(folder_ / kLockFile, ignored);
}

bool RunLock::stop_requested() const {
  std::error_code absent;
  return fs::exists(folder_ / kStopFile, absent);
}

void stop_run(const fs::path& folder, const Notify& notify) {
  if (!is_held(folder)) refuse("no run is using {}; name the folder that is its --out", folder.string());
  File::open_lock(folder / kStopFile);
  notify("Waiting for the run to end its step and save.");
  while (is_held(folder)) std::this_thread::sleep_for(std::chrono::milliseconds(100));
  std::error_code absent;
  fs::remove(folder / kStopFile, absent);
  notify("The run has ended.");
}

}  // namespace spillway

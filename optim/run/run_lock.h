#pragma once

#include <filesystem>

#include "runtime/base/error.h"
#include "runtime/io/lock_file.h"

namespace spillway {

// One process at a time has a run's folder. The lock ends with the process, so it is never stale.
class RunLock {
 public:
  // The folder must exist. Refuses if another process has it.
  explicit RunLock(const std::filesystem::path& folder);
  ~RunLock();
  RunLock(const RunLock&) = delete;
  RunLock& operator=(const RunLock&) = delete;

  bool stop_requested() const;

 private:
  std::filesystem::path folder_;
  LockFile lock_;
};

// Asks the run that has this folder, on whatever machine, to save and stop. Returns once it has ended.
void stop_run(const std::filesystem::path& folder, const Notify& notify);

}  // namespace spillway

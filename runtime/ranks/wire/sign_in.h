#pragma once

#include <filesystem>
#include <string>

#include "runtime/ranks/job/launcher.h"

namespace spillway {

// Until MPI is up no rank can ask another anything. So each signs in with a file in the folder that the launcher keeps
// for the job on this machine, and removes when the job ends.
class SignIn {
 public:
  explicit SignIn(const Launcher& launcher);

  void renew() const;  // At least once a second, or this rank counts as absent.
  std::string name_the_absent() const;

 private:
  std::filesystem::path file_of(int local_rank) const;

  Launcher launcher_;
  std::string prefix_;  // Empty if there is no such folder.
};

}  // namespace spillway

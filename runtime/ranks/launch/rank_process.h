#pragma once

#include <optional>
#include <string>
#include <vector>

#include "runtime/ranks/job/launcher.h"

namespace spillway {

// A child process that is one rank of a local job. It ends with this object, and with the thread that made it.
class RankProcess {
 public:
  RankProcess(const Launcher& launcher, std::vector<std::string> command);
  ~RankProcess();
  RankProcess(const RankProcess&) = delete;
  RankProcess& operator=(const RankProcess&) = delete;

  void send_signal(int signal) const;
  std::optional<int> status();  // Empty while it runs, and below zero for the signal that killed it.

 private:
  int process_ = 0;
  std::optional<int> status_;
};

}  // namespace spillway

#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

namespace spillway {

// Open MPI's launcher as a child process, for ranks on this machine only. It ends if this process does.
class Mpirun {
 public:
  Mpirun();  // Makes the job's private folder.
  ~Mpirun();
  Mpirun(const Mpirun&) = delete;
  Mpirun& operator=(const Mpirun&) = delete;

  std::string supervisor_address() const { return folder_ / "supervisor"; }

  void start(int ranks, const std::vector<std::string>& command);
  void send_signal(int signal) const;
  std::optional<int> status();  // Empty while it runs. 128 + N if it or a rank was killed by signal N.
  std::string output() const;

 private:
  std::filesystem::path folder_;
  int process_ = 0;
  std::optional<int> status_;
};

}  // namespace spillway

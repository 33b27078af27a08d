#pragma once

#include <optional>
#include <string>
#include <utility>

namespace spillway {

// Holds the address at which the ranks reach their supervisor.
constexpr const char* kSupervisorVariable = "SPILLWAY_SUPERVISOR";

// From a rank to its supervisor: first its process, and on failure its exit status and the reason.
struct RankReport {
  int rank = 0;
  int process = 0;
  int status = 0;
  std::string reason;
};

// A local socket between the supervisor and a rank. Its end tells of the rank's, however that came.
class Link {
 public:
  explicit Link(int descriptor = -1) : descriptor_(descriptor) {}
  ~Link();
  Link(Link&& other) noexcept : descriptor_(std::exchange(other.descriptor_, -1)) {}
  Link& operator=(Link&&) = delete;

  static Link listen(const std::string& path);
  static Link connect(const std::string& path);  // If it fails, so does every use.
  Link accept() const;

  int descriptor() const { return descriptor_; }
  void keep_until_exit() { descriptor_ = -1; }

  bool send(const RankReport& report) const;
  std::optional<RankReport> receive() const;  // Empty at the end.

  // The ranks write straight to the supervisor's standard output and error. So a terminal is still a terminal, nothing
  // is lost when they are killed, and mpirun's own output can be kept apart.
  void send_output() const;
  bool receive_output() const;

 private:
  int descriptor_;
};

}  // namespace spillway

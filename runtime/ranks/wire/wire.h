#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>

#include "runtime/ranks/communicator.h"
#include "runtime/ranks/job/launcher.h"
#include "runtime/ranks/job/watchdog.h"

namespace spillway {

// One message on its way to or from another rank of the world. Those of one channel and one peer match in order.
struct Transfer {
  const char* action;  // For messages.
  int channel = 0;
  Message message;  // Not empty.
  bool is_receive = false;
  std::function<void()> done;
};

// Fails for a message whose sender gave it another length.
void require_length(const Transfer& receive, int64_t sent, int64_t expected);

struct HeardNote {
  int peer;
  Note note;
};

// Carries bytes between the ranks of a job. One thread makes every call but `name_the_absent`, and only `join` and
// `leave` wait. What a dead peer was to send or take just never finishes: finding out why is the watchdog's job.
class Wire {
 public:
  virtual ~Wire() = default;

  // Returns once every rank has called it.
  virtual void join() = 0;
  // Whom `join` is waiting for. Another thread calls it at least once a second meanwhile.
  virtual std::string name_the_absent() = 0;

  virtual void start(Transfer transfer) = 0;
  virtual bool is_idle() const = 0;
  virtual bool advance() = 0;  // Whether anything has moved.

  virtual void send_note(int peer, Note note) = 0;  // It may be lost.
  virtual std::optional<HeardNote> hear_note() = 0;

  virtual void leave() = 0;  // When all ranks do.
  virtual void abort() = 0;  // Has a launcher that would not notice this rank's death end the others.
};

// For the ranks of --nproc: Unix sockets in the job's folder.
std::unique_ptr<Wire> make_socket_wire(const Launcher& launcher);

// For the ranks of mpirun and srun: the system's Open MPI, which is loaded only now.
std::unique_ptr<Wire> make_mpi_wire(const Launcher& launcher);

// A rank's socket is there from when it joins until it leaves in good order.
std::filesystem::path socket_of(const std::filesystem::path& job_folder, int rank);

}  // namespace spillway

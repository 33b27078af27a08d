#pragma once

#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "runtime/base/error.h"
#include "runtime/ranks/communicator.h"

namespace spillway {

// The processes of a job, one a rank. Its calls work on host memory, and all ranks make them in the same order.
class World {
 public:
  virtual ~World() = default;

  virtual int size() const = 0;
  virtual int rank() const = 0;
  virtual int local_size() const = 0;  // The ranks on this machine.
  virtual int local_rank() const = 0;
  virtual int ranks_on_gpu() const { return 1; }  // Those that use this rank's GPU, itself included.

  // Everyone's bytes, in rank order. The lengths may differ.
  virtual std::vector<std::string> all_gather(std::string_view mine) = 0;
  // The same, but only rank 0 gets them; the others get nothing.
  virtual std::vector<std::string> gather(std::string_view mine) = 0;

  // The ranks that give the same color, in the order of their keys: over NCCL if `on_gpu`, and over sockets or MPI if
  // not. It must not outlive the world.
  virtual std::unique_ptr<Communicator> connect(int color, int key, bool on_gpu) = 0;
};

// One rank, with no launcher.
std::unique_ptr<World> make_lone_world();

struct WorldOptions {
  double timeout_seconds = 1800;  // A rank that keeps the others waiting longer ends the job.
  Notify notify;                  // Also says why the job ends, on any rank and from another thread.
  bool use_gpu = true;            // False leaves CUDA alone.
  Notify on_end;                  // If set, it gets that reason instead.
};

// Joins the job if a launcher (--nproc, mpirun, srun) started this process, and is a lone world if none did.
// It is for a process that exists to be a rank, never for one in which Spillway is a guest: a rank takes its GPU and
// its share of the cores here for good. So call it before CUDA or oneTBB starts, and only once. When another rank dies,
// fails or stalls, no call throws: the reason goes to `notify`, and the process exits with 1.
std::unique_ptr<World> join_world(const WorldOptions& options);

}  // namespace spillway

#pragma once

// From a program to the memory that it needs and the copies between homes and tasks.

#include <vector>

#include "placement/cost/machine.h"
#include "runtime/schedule/schedule.h"

namespace spillway {

// A range of one space, held for a buffer's home or for a copy of it. Its life is counted in tasks, both ends included.
struct Storage {
  BufferId buffer = kNoBuffer;
  Space space = Space::kDevice;
  int64_t bytes = 0;
  int begin = 0;
  int end = 0;         // Before `begin`, if it lives across the end of the step.
  bool fixed = false;  // It lives for the whole run.
  int64_t address = kNoAddress;
  int64_t in_ring =
      kNoAddress;  // Its offset in the ring, if bytes only pass through it on their way to or from the disk.

  bool wraps() const { return end < begin; }
};

struct Location {
  int storage = -1;
  int64_t offset = 0;
};

// One hop of a copy.
struct Transfer {
  int task = 0;
  bool after = false;               // It follows that task; otherwise it comes before.
  StreamId stream = kUploadStream;  // Its link's.
  Phases phases = kPassPhase;
  Location from;
  Location to;
  int64_t bytes = 0;
};

struct Lowered {
  Program program;
  std::vector<Storage> storages;
  std::vector<Transfer>
      transfers;                   // In the order of their tasks: each as late as it can load, as soon as it can store.
  std::vector<int> first_operand;  // For each task, into `operands`.
  std::vector<Location> operands;
  std::vector<int> homes;  // For each buffer, its storage at home, or -1.
  std::vector<double> task_seconds;
  ByTier<int64_t> space_bytes{};
  int64_t ring_bytes = 0;     // Of the host's.
  int64_t packing_steps = 0;  // The work that finding the addresses took.

  int64_t address(Location location) const { return storages[location.storage].address + location.offset; }
};

// A task on the device uses a whole copy of a buffer from the host, which stays while the step is in that block or the
// next. A task on the host gets a copy of just its range. Where no link joins the two memories, the bytes pass
// through a short-lived copy in each memory on the way.
Lowered lower(Program program);

// Makes copies live long enough that their transfers can hide behind other work.
void lengthen_lifetimes(Lowered& lowered, const Rates& rates, int prefetch);

// Cuts the copies between the disk and the device into pieces, which take turns in a small ring on the host.
void pass_through_ring(Lowered& lowered, int prefetch);

// Gives each storage an address, and each space its size.
void assign_addresses(Lowered& lowered);

}  // namespace spillway

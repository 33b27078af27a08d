#pragma once

#include <memory>
#include <string>
#include <vector>

#include "runtime/ranks/communicator.h"

namespace spillway {

class Transport;

struct Group {
  std::vector<int> members;  // Their ranks in the world.
  int rank = 0;              // This rank's place among them.
  int channel = 0;           // No other group of this rank has it.

  int size() const { return static_cast<int>(members.size()); }
};

// Throws unless every peer is in the group and the messages of this rank to itself match.
void check_messages(const Group& group, std::span<const Message> sends, std::span<const Message> receives);

std::unique_ptr<Communicator> make_host_communicator(Transport& transport, const Group& group);

// On this process's GPU. Every member calls it at once.
std::unique_ptr<Communicator> make_nccl_communicator(Transport& transport, const Group& group);

// NCCL refuses two ranks on one GPU unless they seem to be on different machines. Call it before NCCL starts.
void let_nccl_share_gpus(int rank, bool on_one_machine);

}  // namespace spillway

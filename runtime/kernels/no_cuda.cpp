#ifndef SPILLWAY_HAS_CUDA

#include "runtime/base/error.h"
#include "runtime/kernels/backend.h"
#include "runtime/ranks/job/group.h"

namespace spillway {

std::string why_no_gpu() { return "this build has no CUDA backend"; }

Abilities gpu_abilities() { refuse("{}", why_no_gpu()); }

std::string choose_gpu(int /*local_rank*/) { return ""; }

std::unique_ptr<Backend> make_cuda_backend(bool /*deterministic*/, const std::string& /*cache_folder*/) {
  refuse("{}", why_no_gpu());
}

std::unique_ptr<Communicator> make_nccl_communicator(Transport& /*transport*/, const Group& /*group*/) {
  refuse("{}", why_no_gpu());
}

void let_nccl_share_gpus(int /*rank*/, bool /*on_one_machine*/) {}

}  // namespace spillway

#endif

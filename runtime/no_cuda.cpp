#ifndef SPILLWAY_HAS_CUDA

#include "runtime/backend.h"
#include "runtime/error.h"

namespace spillway {

std::string why_no_gpu() { return "this build has no CUDA backend"; }

std::unique_ptr<Backend> make_cuda_backend(bool /*deterministic*/) { refuse("{}", why_no_gpu()); }

}  // namespace spillway

#endif

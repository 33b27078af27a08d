#pragma once

#include <memory>
#include <string>

namespace spillway {

struct KernelContext {
  void* cuda_stream = nullptr;  // Null on the CPU.
  bool deterministic = true;    // Otherwise the fastest kernels are found by measuring,
  std::string cache_folder;     // and remembered here, if it is not empty.
};

// The kernels of a few related ops, in the order of one stream. They never allocate, and sum in an order that only the
// shapes decide, except where noted.
//
// A family is an interface in a header of its own, with two factories: on_cpu() in runtime/cpu, the readable reference
// whose results do not depend on the number of threads, and on_cuda(context) in runtime/cuda.
class KernelFamily {
 public:
  virtual ~KernelFamily() = default;
};

}  // namespace spillway

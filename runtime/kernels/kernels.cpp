#include "runtime/kernels/kernels.h"

#include "runtime/base/error.h"

namespace spillway {

KernelFamily& Kernels::find(std::type_index family, Factory factory) {
  const std::lock_guard lock(mutex_);
  std::unique_ptr<KernelFamily>& found = families_[family];
  if (!found) found = factory(context_);
  if (!found) fail("the step was planned with a GPU's kernels, and cannot run on the CPU");
  return *found;
}

}  // namespace spillway

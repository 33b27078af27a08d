#pragma once

#include <map>
#include <mutex>
#include <typeindex>

#include "runtime/kernels/family.h"

namespace spillway {

// What a backend computes on one stream. It knows no family by name: each is made when it is first asked for.
class Kernels {
 public:
  explicit Kernels(KernelContext context = {}) : context_(std::move(context)) {}

  template <class Family>
  Family& of() {
    return static_cast<Family&>(find(typeid(Family), make<Family>));
  }

 private:
  using Factory = std::unique_ptr<KernelFamily> (*)(const KernelContext&);

  template <class Family>
  static std::unique_ptr<KernelFamily> make([[maybe_unused]] const KernelContext& context) {
#ifdef SPILLWAY_HAS_CUDA
    if (context.cuda_stream != nullptr) return Family::on_cuda(context);
#endif
    if constexpr (requires { Family::on_cpu(); }) return Family::on_cpu();
    return nullptr;
  }

  KernelFamily& find(std::type_index family, Factory factory);

  KernelContext context_;
  std::mutex mutex_;  // The tasks of every stream's thread come here.
  std::map<std::type_index, std::unique_ptr<KernelFamily>> families_;
};

}  // namespace spillway

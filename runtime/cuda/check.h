#pragma once

#include <cuda_runtime_api.h>

#include <memory>
#include <string_view>
#include <type_traits>

namespace spillway {

void check(cudaError_t status, std::string_view action);

inline void check_launch(std::string_view kernel) { check(cudaGetLastError(), kernel); }

template <auto kDestroy>
struct Destroyer {
  template <class T>
  void operator()(T* handle) const {
    kDestroy(handle);
  }
};

// Owns a handle of one of NVIDIA's C libraries.
template <class Handle, auto kDestroy>
using Owned = std::unique_ptr<std::remove_pointer_t<Handle>, Destroyer<kDestroy>>;

using OwnedEvent = Owned<cudaEvent_t, cudaEventDestroy>;

OwnedEvent create_event(unsigned flags);

int device_attribute(cudaDeviceAttr attribute);

}  // namespace spillway

#pragma once

#include <string_view>

namespace spillway {

// Names the calling thread's work in NVIDIA's profilers (NVTX) while it lives. The text must end in a null.
class ProfilerRange {
 public:
#ifdef SPILLWAY_HAS_CUDA
  explicit ProfilerRange(std::string_view name);
  ~ProfilerRange();
#else
  explicit ProfilerRange(std::string_view /*name*/) {}
#endif
  ProfilerRange(const ProfilerRange&) = delete;
  ProfilerRange& operator=(const ProfilerRange&) = delete;
};

}  // namespace spillway

#pragma once

// cuBLASLt, cuDNN, NVRTC and NCCL are loaded when a GPU first needs them, so that the CPU needs none of them.

#include <filesystem>
#include <vector>

namespace spillway {

// Looks for them in these folders before the system's, as the Python package does with those of NVIDIA's wheels. A copy
// that the process has loaded already comes first of all. Like loading itself, this holds for the whole process.
void prefer_gpu_libraries_in(std::vector<std::filesystem::path> folders);

// The places to try for the library of that file name, in order.
std::vector<std::filesystem::path> gpu_library_candidates(const std::string& name);

}  // namespace spillway

#include "runtime/cuda/lazy/libraries.h"

#include <cuda_runtime_api.h>
#include <fmt/core.h>

#include "runtime/kernels/gpu_libraries.h"

namespace spillway::lazy {
namespace {

namespace fs = std::filesystem;

constexpr int kCudaMajor = CUDART_VERSION / 1000;

SharedLibrary load(const std::string& name, const fs::path& folder_of_build) {
  std::vector<fs::path> candidates = gpu_library_candidates(name);
  candidates.push_back(folder_of_build / name);
  return {candidates, fmt::format("a GPU needs NVIDIA's libraries. Run `pip install 'spillway-train[cuda{}]'`, name "
                                  "their folders in LD_LIBRARY_PATH, or give --device cpu",
                                  kCudaMajor)};
}

// cuDNN compiles its fused attention with NVRTC, and without it would only say that it has no such kernel. NVRTC in
// turn asks the system's loader for its built-ins, which does not look beside it.
void load_nvrtc() {
  const fs::path folder = load(fmt::format("libnvrtc.so.{}", kCudaMajor), SPILLWAY_CUDA_FOLDER).folder();
  for (const fs::directory_entry& file : fs::directory_iterator(folder)) {
    if (file.path().filename().string().starts_with(fmt::format("libnvrtc-builtins.so.{}.", kCudaMajor))) {
      const SharedLibrary built_ins({&file.path(), 1}, "install NVRTC again");
    }
  }
}

}  // namespace

const SharedLibrary& cublas_lt() {
  static const SharedLibrary kLibrary = load(fmt::format("libcublasLt.so.{}", kCudaMajor), SPILLWAY_CUDA_FOLDER);
  return kLibrary;
}

const SharedLibrary& cudnn() {
  static const SharedLibrary kLibrary = [] {
    cublas_lt();
    load_nvrtc();
    return load("libcudnn.so.9", SPILLWAY_CUDNN_FOLDER);
  }();
  return kLibrary;
}

const SharedLibrary& nccl() {
  static const SharedLibrary kLibrary = load("libnccl.so.2", SPILLWAY_NCCL_FOLDER);
  return kLibrary;
}

}  // namespace spillway::lazy

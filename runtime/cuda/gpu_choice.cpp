#include <dlfcn.h>
#include <fmt/format.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstdlib>
#include <sstream>
#include <vector>

#include "runtime/backend.h"
#include "runtime/cuda/check.h"
#include "runtime/error.h"

namespace spillway {
namespace {

constexpr const char* kChosen = "SPILLWAY_GPU_IS_CHOSEN";

int count_gpus() {
  int count = 0;
  if (cudaGetDeviceCount(&count) == cudaSuccess) return count;
  cudaGetLastError();
  return 0;
}

bool cuda_has_started() {
  void* driver = dlopen("libcuda.so.1", RTLD_LAZY | RTLD_NOLOAD);
  if (driver != nullptr) dlclose(driver);
  return driver != nullptr;
}

// CUDA reads the order of the GPUs once, when it starts, and counting them starts it.
int count_gpus_in_a_child() {
  const pid_t child = fork();
  if (child == 0) std::_Exit(count_gpus());
  int status = 0;
  while (child > 0 && waitpid(child, &status, 0) < 0 && errno == EINTR) {
  }
  if (child < 0 || !WIFEXITED(status)) fail("the process that counts the GPUs failed");
  return WEXITSTATUS(status);
}

// The others stay visible, which NCCL needs to reach their memory.
void put_first(int index, int count) {
  std::vector<std::string> names;
  const char* visible = std::getenv("CUDA_VISIBLE_DEVICES");
  std::istringstream list(visible != nullptr ? visible : "");
  for (std::string name; std::ssize(names) < count;) {
    names.push_back(std::getline(list, name, ',') ? name : std::to_string(names.size()));
  }
  std::ranges::rotate(names, names.begin() + index);
  setenv("CUDA_VISIBLE_DEVICES", fmt::format("{}", fmt::join(names, ",")).c_str(), 1);
}

}  // namespace

std::string choose_gpu(int local_rank) {
  if (local_rank != 0 && std::getenv(kChosen) == nullptr) {
    const bool too_late = cuda_has_started();
    const int count = too_late ? count_gpus() : count_gpus_in_a_child();
    if (count > 0 && local_rank % count != 0) {
      if (too_late) fail("CUDA started before local rank {} chose its GPU; call join_world first", local_rank);
      put_first(local_rank % count, count);
    }
    setenv(kChosen, "1", 1);
  }
  if (!why_no_gpu().empty()) return "";
  std::array<char, 32> bus{};
  check(cudaDeviceGetPCIBusId(bus.data(), bus.size(), 0), "cudaDeviceGetPCIBusId");
  return bus.data();
}

}  // namespace spillway

#include <dlfcn.h>
#include <fmt/format.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstdlib>
#include <memory>
#include <optional>
#include <sstream>
#include <vector>

#include "runtime/base/error.h"
#include "runtime/cuda/check.h"
#include "runtime/kernels/backend.h"

namespace spillway {
namespace {

constexpr const char* kChosen = "SPILLWAY_GPU_IS_CHOSEN";

// The driver is asked directly, since any call to CUDA's runtime would start it. That it is loaded says nothing:
// cuBLASLt loads it before main().
class Driver {
 public:
  // Nothing before CUDA has started.
  std::optional<int> gpus() const {
    int count = 0;
    return call("cuDeviceGetCount", &count) ? std::optional(count) : std::nullopt;
  }

  // CUDA reads the order of the GPUs once, when it starts, and counting them starts it.
  int gpus_seen_by_a_child() const {
    if (!library_) return 0;
    const pid_t child = fork();
    if (child == 0) std::_Exit(call("cuInit", 0U) ? gpus().value_or(0) : 0);
    int status = 0;
    while (child > 0 && waitpid(child, &status, 0) < 0 && errno == EINTR) {
    }
    if (child < 0 || !WIFEXITED(status)) fail("the process that counts the GPUs failed");
    return WEXITSTATUS(status);
  }

 private:
  template <class Argument>
  bool call(const char* name, Argument argument) const {
    void* function = library_ ? dlsym(library_.get(), name) : nullptr;
    return function != nullptr && reinterpret_cast<int (*)(Argument)>(function)(argument) == 0;
  }

  std::unique_ptr<void, int (*)(void*)> library_{dlopen("libcuda.so.1", RTLD_LAZY | RTLD_NODELETE), dlclose};
};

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
    const Driver driver;
    const bool too_late = driver.gpus().has_value();
    const int count = too_late ? driver.gpus().value() : driver.gpus_seen_by_a_child();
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

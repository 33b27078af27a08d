#include "runtime/kernels/gpu_libraries.h"

#include <mutex>

#include "runtime/host/shared_library.h"

namespace spillway {
namespace {

struct Preferred {
  std::mutex mutex;
  std::vector<std::filesystem::path> folders;
};

Preferred& preferred() {
  static Preferred instance;
  return instance;
}

}  // namespace

void prefer_gpu_libraries_in(std::vector<std::filesystem::path> folders) {
  const std::lock_guard lock(preferred().mutex);
  preferred().folders = std::move(folders);
}

std::vector<std::filesystem::path> gpu_library_candidates(const std::string& name) {
  if (SharedLibrary::is_loaded(name)) return {name};
  const std::lock_guard lock(preferred().mutex);
  std::vector<std::filesystem::path> candidates;
  for (const std::filesystem::path& folder : preferred().folders) candidates.push_back(folder / name);
  candidates.emplace_back(name);
  return candidates;
}

}  // namespace spillway

#include "runtime/host/shared_library.h"

#include <dlfcn.h>
#include <link.h>

#include "runtime/base/error.h"

namespace spillway {

SharedLibrary::SharedLibrary(std::span<const std::filesystem::path> candidates, const std::string& remedy,
                             Symbols symbols)
    : remedy_(remedy) {
  std::string cause;
  for (const std::filesystem::path& candidate : candidates) {
    if (std::error_code ignored; candidate.has_parent_path() && !std::filesystem::exists(candidate, ignored)) continue;
    handle_ = dlopen(candidate.c_str(), RTLD_LAZY | (symbols == Symbols::kPrivate ? RTLD_LOCAL : RTLD_GLOBAL));
    if (handle_ != nullptr) return;
    if (cause.empty()) cause = dlerror();
  }
  refuse("{}; {}", cause.empty() ? fmt::format("there is no {}", candidates.back().string()) : cause, remedy);
}

bool SharedLibrary::is_loaded(const std::string& name) {
  return dlopen(name.c_str(), RTLD_LAZY | RTLD_NOLOAD) != nullptr;
}

std::filesystem::path SharedLibrary::folder() const {
  const link_map* map = nullptr;
  if (dlinfo(handle_, RTLD_DI_LINKMAP, static_cast<void*>(&map)) != 0) fail("{}", dlerror());
  return std::filesystem::path(map->l_name).parent_path();
}

void* SharedLibrary::address_of(const char* name) const {
  void* address = dlsym(handle_, name);
  if (address == nullptr) refuse("{}, so that library is too old; {}", dlerror(), remedy_);
  return address;
}

}  // namespace spillway

#include "runtime/host/cache_folder.h"

#include <cstdlib>
#include <utility>

namespace spillway {

std::filesystem::path cache_folder() {
  for (const auto& [variable, below] : {std::pair("SPILLWAY_CACHE", ""), std::pair("XDG_CACHE_HOME", "spillway"),
                                        std::pair("HOME", ".cache/spillway")}) {
    const char* value = std::getenv(variable);
    if (value != nullptr && *value != '\0') return std::filesystem::path(value) / below;
  }
  return {};
}

}  // namespace spillway

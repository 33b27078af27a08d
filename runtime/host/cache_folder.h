#pragma once

#include <filesystem>

namespace spillway {

// $SPILLWAY_CACHE, or spillway/ in the user's cache folder. Empty if there is neither. It may not exist yet.
std::filesystem::path cache_folder();

}  // namespace spillway

#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>

namespace spillway {

// The path itself, made absolute, or the nearest folder above it that exists.
std::filesystem::path nearest_existing(const std::filesystem::path& path);

// On the file system of a path that need not exist yet, if it says.
std::optional<int64_t> free_disk_bytes(const std::filesystem::path& path);

}  // namespace spillway

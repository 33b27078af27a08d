#pragma once

// Reading what the kernel says in /proc and /sys. A file that is absent or unreadable says nothing: sandboxes hide
// many.

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace spillway {

std::vector<std::string> read_lines(const std::filesystem::path& file);

std::vector<std::string> split_fields(std::string_view line, std::string_view separators = " \t");

// The field at `index` of the first line, if it is a number.
std::optional<int64_t> read_number(const std::filesystem::path& file, size_t index = 0);

// The number on the line that starts with `key`, in bytes where "kB" follows it.
std::optional<int64_t> read_entry(const std::filesystem::path& file, std::string_view key);

}  // namespace spillway

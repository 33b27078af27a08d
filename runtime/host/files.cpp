#include "runtime/host/files.h"

#include <algorithm>
#include <charconv>
#include <fstream>

#include "runtime/base/units.h"

namespace spillway {
namespace {

std::optional<int64_t> number_at(const std::vector<std::string>& fields, size_t index) {
  if (index >= fields.size()) return std::nullopt;
  const char* end = fields[index].data() + fields[index].size();
  int64_t value = 0;
  const auto [rest, error] = std::from_chars(fields[index].data(), end, value);
  if (error != std::errc() || rest != end) return std::nullopt;
  return value;
}

}  // namespace

std::vector<std::string> read_lines(const std::filesystem::path& file) {
  std::ifstream in(file);
  std::vector<std::string> lines;
  for (std::string line; std::getline(in, line);) lines.push_back(line);
  return lines;
}

std::vector<std::string> split_fields(std::string_view line, std::string_view separators) {
  std::vector<std::string> fields;
  for (size_t begin = 0; begin < line.size();) {
    const size_t end = std::min(line.find_first_of(separators, begin), line.size());
    if (end > begin) fields.emplace_back(line.substr(begin, end - begin));
    begin = end + 1;
  }
  return fields;
}

std::optional<int64_t> read_number(const std::filesystem::path& file, size_t index) {
  const auto lines = read_lines(file);
  return lines.empty() ? std::nullopt : number_at(split_fields(lines.front()), index);
}

std::optional<int64_t> read_entry(const std::filesystem::path& file, std::string_view key) {
  for (const std::string& line : read_lines(file)) {
    const auto fields = split_fields(line, " \t:");
    if (fields.empty() || fields.front() != key) continue;
    const auto value = number_at(fields, 1);
    if (value) return *value * (fields.back() == "kB" ? kKiB : 1);
  }
  return std::nullopt;
}

}  // namespace spillway

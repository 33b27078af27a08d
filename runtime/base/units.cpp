#include "runtime/base/units.h"

#include <algorithm>
#include <array>
#include <cctype>
#include <charconv>
#include <cmath>

#include "runtime/base/error.h"
#include "runtime/base/numeric.h"

namespace spillway {

std::string format_bytes(int64_t bytes) {
  if (bytes > -kKiB && bytes < kKiB) return fmt::format("{} B", bytes);
  constexpr std::array kNames = {"KiB", "MiB", "GiB", "TiB"};
  double value = static_cast<double>(bytes) / kKiB;
  size_t unit = 0;
  for (; std::abs(value) >= kKiB && unit + 1 < kNames.size(); ++unit) value /= kKiB;
  return fmt::format("{:.{}f} {}", value, std::abs(value) < 100 ? 2 : 1, kNames[unit]);
}

std::string format_bytes_flag(int64_t bytes) {
  if (bytes < 16 * kMiB) return fmt::format("{}KiB", ceil_div(bytes, kKiB));
  return fmt::format("{}MiB", ceil_div(bytes, kMiB));
}

int64_t parse_bytes(std::string_view text) {
  double value = 0;
  const auto [rest, error] = std::from_chars(text.begin(), text.end(), value);
  std::string unit;
  for (const char c : std::string_view(rest, text.end())) {
    if (c != ' ') unit += static_cast<char>(std::tolower(static_cast<unsigned char>(c)));
  }
  constexpr std::string_view kPrefixes = "kmgt";
  if (const size_t power = unit.empty() ? std::string_view::npos : kPrefixes.find(unit[0]);
      power != std::string_view::npos) {
    value *= std::pow(unit.substr(1) == "b" ? 1000.0 : 1024.0, static_cast<double>(power + 1));
    unit = unit.substr(1) == "ib" ? "" : unit.substr(1);
  }
  if (error != std::errc() || !(unit.empty() || unit == "b") || !(value >= 0 && value < 0x1p60)) {
    refuse("'{}' is not a size; give bytes, or a number with a unit such as 24GiB", text);
  }
  return std::llround(value);
}

std::string with_commas(int64_t number) {
  std::string digits = std::to_string(number);
  for (int at = static_cast<int>(digits.size()) - 3; at > (number < 0 ? 1 : 0); at -= 3)
    digits.insert(digits.begin() + at, ',');
  return digits;
}

std::string format_rate(double rate) { return rate < 100 ? fmt::format("{:.3g}", rate) : fmt::format("{:.0f}", rate); }

std::string format_seconds(double seconds) {
  if (!(std::abs(seconds) < 0x1p60)) return "unknown";
  if (seconds < 0.01) return fmt::format("{:.2f} ms", seconds * 1e3);
  if (seconds < 1) return fmt::format("{:.0f} ms", seconds * 1e3);
  if (seconds < 60) return fmt::format("{:.{}f} s", seconds, seconds < 10 ? 2 : 1);
  const auto whole = static_cast<int64_t>(seconds);
  if (whole < 3600) return fmt::format("{}m{:02}s", whole / 60, whole % 60);
  return fmt::format("{}h{:02}m", whole / 3600, whole % 3600 / 60);
}

}  // namespace spillway

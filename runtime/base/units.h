#pragma once

#include <cstdint>
#include <string>
#include <string_view>

namespace spillway {

constexpr int64_t kKiB = 1024;
constexpr int64_t kMiB = 1024 * kKiB;
constexpr int64_t kGiB = 1024 * kMiB;

// "512 B", "1.50 GiB".
std::string format_bytes(int64_t bytes);

// The size rounded up to a value that parse_bytes reads back: "1537MiB".
std::string format_bytes_flag(int64_t bytes);

// Reads "1024", "24GiB", "1.5 GB" or "512M". A bare K, M, G or T is binary. Refuses anything else.
int64_t parse_bytes(std::string_view text);

// "10,412"
std::string with_commas(int64_t number);

// Three digits, or all that stand before the point: "42.9", "1170".
std::string format_rate(double rate);

// "850 ms", "12.3 s", "4m05s", "2h10m"; "unknown" for infinity and NaN.
std::string format_seconds(double seconds);

}  // namespace spillway

#include "runtime/base/units.h"

#include <gmock/gmock.h>

#include <limits>

#include "runtime/base/error.h"

namespace spillway {
namespace {

TEST(Units, FormatsBytes) {
  EXPECT_EQ(format_bytes(0), "0 B");
  EXPECT_EQ(format_bytes(1023), "1023 B");
  EXPECT_EQ(format_bytes(kKiB), "1.00 KiB");
  EXPECT_EQ(format_bytes(512 * kMiB), "512.0 MiB");
  EXPECT_EQ(format_bytes(3 * kGiB / 2), "1.50 GiB");
  EXPECT_EQ(format_bytes(-3 * kGiB / 2), "-1.50 GiB");
  EXPECT_EQ(format_bytes(kGiB * 1024 * 2048), "2048.0 TiB");
}

TEST(Units, ParsesBinaryAndDecimalSizes) {
  EXPECT_EQ(parse_bytes("0"), 0);
  EXPECT_EQ(parse_bytes("1024"), 1024);
  EXPECT_EQ(parse_bytes("17 B"), 17);
  EXPECT_EQ(parse_bytes("24GiB"), 24 * kGiB);
  EXPECT_EQ(parse_bytes("24gib"), 24 * kGiB);
  EXPECT_EQ(parse_bytes("512M"), 512 * kMiB);
  EXPECT_EQ(parse_bytes("0.5T"), 512 * kGiB);
  EXPECT_EQ(parse_bytes("3kB"), 3000);
  EXPECT_EQ(parse_bytes("1.5 GB"), 1'500'000'000);
  EXPECT_EQ(parse_bytes("4.1GB"), 4'100'000'000);  // The nearest double to 4.1 is below it.
}

TEST(Units, RefusesWhatIsNoSizeAndQuotesIt) {
  for (const char* text : {"", "GiB", "-1", "-2GiB", "12 apples", "1GiBs", "1,5GB", "nan", "inf", "1e999", "1e9TiB"}) {
    EXPECT_THAT([&] { parse_bytes(text); },
                testing::ThrowsMessage<Refusal>(testing::HasSubstr(fmt::format("'{}'", text))));
  }
}

TEST(Units, AFlagReadsBackAsEnoughAndLittleMore) {
  EXPECT_EQ(format_bytes_flag(1536 * kMiB + 1), "1537MiB");
  for (const int64_t bytes : {int64_t{0}, int64_t{1}, kKiB, 16 * kMiB - 1, 16 * kMiB + 1, 700 * kGiB + 3}) {
    const int64_t read = parse_bytes(format_bytes_flag(bytes));
    EXPECT_GE(read, bytes);
    EXPECT_LT(read, bytes + (bytes < 16 * kMiB ? kKiB : kMiB));
  }
}

TEST(Units, FormatsSeconds) {
  EXPECT_EQ(format_seconds(0.00125), "1.25 ms");
  EXPECT_EQ(format_seconds(0.85), "850 ms");
  EXPECT_EQ(format_seconds(2.5), "2.50 s");
  EXPECT_EQ(format_seconds(12.34), "12.3 s");
  EXPECT_EQ(format_seconds(245.9), "4m05s");
  EXPECT_EQ(format_seconds(7830), "2h10m");
}

TEST(Units, ALargeRateHasNoExponent) {
  EXPECT_EQ(format_rate(42.94), "42.9");
  EXPECT_EQ(format_rate(99.97), "100");
  EXPECT_EQ(format_rate(999.7), "1000");
  EXPECT_EQ(format_rate(1174.2), "1174");
}

// The time left is a division by a rate that may still be zero.
TEST(Units, ATimeThatIsNoNumberIsUnknown) {
  EXPECT_EQ(format_seconds(std::numeric_limits<double>::infinity()), "unknown");
  EXPECT_EQ(format_seconds(std::numeric_limits<double>::quiet_NaN()), "unknown");
}

}  // namespace
}  // namespace spillway

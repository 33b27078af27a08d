#include "optim/run/tensorboard.h"

#include <bit>
#include <chrono>
#include <string>

#include "runtime/base/error.h"

namespace spillway {
namespace {

namespace fs = std::filesystem;

// Field numbers of TensorFlow's Event, Summary, Summary.Value and SessionLog.
constexpr int kWallTime = 1, kStep = 2, kFileVersion = 3, kSummary = 5, kSessionLog = 7;
constexpr int kValue = 1;
constexpr int kTag = 1, kSimpleValue = 2;
constexpr int kStatus = 1, kStatusStart = 1;

template <class T>
std::string bytes_of(T value) {
  return {reinterpret_cast<const char*>(&value), sizeof(T)};
}

std::string varint(uint64_t number) {
  std::string bytes;
  for (; number >= 0x80; number >>= 7) bytes += static_cast<char>(number | 0x80);
  return bytes + static_cast<char>(number);
}

std::string integer_field(int field, int64_t value) { return varint(field << 3) + varint(value); }
std::string double_field(int field, double value) { return varint(field << 3 | 1) + bytes_of(value); }
std::string float_field(int field, float value) { return varint(field << 3 | 5) + bytes_of(value); }
std::string bytes_field(int field, std::string_view value) {
  return (varint(field << 3 | 2) + varint(value.size())).append(value);
}

double wall_seconds() {
  return std::chrono::duration<double>(std::chrono::system_clock::now().time_since_epoch()).count();
}

// TensorBoard reads a folder's files in the order of their names.
File create_in(const fs::path& folder) {
  fs::create_directories(folder);
  return File::create(folder / fmt::format("events.out.tfevents.{:.6f}.spillway", wall_seconds()));
}

}  // namespace

uint32_t record_checksum(std::string_view bytes) {
  uint32_t crc = ~0U;
  for (const char byte : bytes) {
    crc ^= static_cast<uint8_t>(byte);
    for (int bit = 0; bit < 8; ++bit) crc = (crc >> 1) ^ ((crc & 1) * 0x82f63b78U);
  }
  return std::rotr(~crc, 15) + 0xa282ead8U;
}

EventFile::EventFile(const fs::path& folder, int64_t first_step) : file_(create_in(folder)) {
  write_event(0, bytes_field(kFileVersion, "brain.Event:2"));
  write_event(first_step, bytes_field(kSessionLog, integer_field(kStatus, kStatusStart)));
}

void EventFile::add(int64_t step, std::initializer_list<Scalar> scalars) {
  std::string summary;
  for (const auto& [tag, value] : scalars) {
    summary += bytes_field(kValue, bytes_field(kTag, tag) + float_field(kSimpleValue, static_cast<float>(value)));
  }
  write_event(step, bytes_field(kSummary, summary));
}

void EventFile::write_event(int64_t step, std::string_view content) {
  const std::string event = (double_field(kWallTime, wall_seconds()) + integer_field(kStep, step)).append(content);
  const std::string length = bytes_of<uint64_t>(event.size());
  const std::string record = length + bytes_of(record_checksum(length)) + event + bytes_of(record_checksum(event));
  file_.write(end_, std::as_bytes(std::span(record)));
  end_ += std::ssize(record);
}

}  // namespace spillway

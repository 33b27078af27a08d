#pragma once

#include <cstdint>
#include <filesystem>
#include <span>
#include <string>
#include <string_view>
#include <utility>

namespace spillway::data {

// Owns a file descriptor. Errors name the file.
class File {
 public:
  File(int descriptor, std::string name) : descriptor_(descriptor), name_(std::move(name)) {}
  File(File&& other) noexcept : descriptor_(std::exchange(other.descriptor_, -1)), name_(std::move(other.name_)) {}
  File& operator=(File&&) = delete;
  ~File();

  // Refuses anything but a regular file.
  static File open(const std::filesystem::path& path);

  // Nameless, so they vanish when closed.
  static File in_memory();
  static File temporary();

  int descriptor() const { return descriptor_; }
  const std::string& name() const { return name_; }
  int64_t size() const;
  int64_t modified_nanoseconds() const;

  // Short only at the end of the file.
  std::string read(int64_t offset, int64_t bytes) const;
  void write(int64_t offset, std::string_view bytes) const;

  // XXH3 (64 bits) of everything from `offset` on.
  uint64_t hash(int64_t offset = 0) const;

 private:
  int descriptor_;
  std::string name_;
};

// A file that takes its name only once it is whole, and is removed otherwise.
class PendingFile {
 public:
  PendingFile(std::filesystem::path destination, std::filesystem::path meanwhile);
  ~PendingFile();

  const File& file() const { return file_; }
  void commit();

 private:
  std::filesystem::path destination_;
  std::filesystem::path meanwhile_;
  File file_;
  bool committed_ = false;
};

// The text of errno.
std::string last_error();

template <class T>
std::string_view bytes_of(std::span<const T> values) {
  return {reinterpret_cast<const char*>(values.data()), values.size_bytes()};
}

template <class T>
std::string_view bytes_of(const T& value) {
  return {reinterpret_cast<const char*>(&value), sizeof value};
}

}  // namespace spillway::data

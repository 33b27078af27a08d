#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <span>
#include <string>
#include <string_view>

namespace spillway {

// An open file, read and written by offset, so several threads may share it. Every error names the file.
class File {
 public:
  // Follows symbolic links. Refuses what is missing, unreadable or not a regular file.
  static File open(const std::filesystem::path& path);
  // For writing, and reading back. Empties a file that exists.
  static File create(const std::filesystem::path& path);
  // Only for `sync`.
  static File open_folder(const std::filesystem::path& path);
  // Both have no name, so they vanish when closed, and no other process can change them.
  static File in_memory();
  static File temporary();

  // Takes over an open descriptor. `path` names it in errors.
  File(int descriptor, std::filesystem::path path);
  File(File&& other) noexcept;
  File& operator=(File&& other) noexcept;
  ~File();

  const std::filesystem::path& path() const { return path_; }
  int descriptor() const { return descriptor_; }
  int64_t size() const;
  int64_t modified_nanoseconds() const;

  // Both move every byte or fail: the end of the file and a full disk are errors.
  void read(int64_t offset, std::span<std::byte> out) const;
  void write(int64_t offset, std::span<const std::byte> bytes);
  void write(int64_t offset, std::string_view text) { write(offset, std::as_bytes(std::span(text))); }

  // Short only at the end of the file.
  std::string read_up_to(int64_t offset, int64_t bytes) const;

  // XXH3 (64 bits) of everything from `offset` on.
  uint64_t hash(int64_t offset = 0) const;

  // Gives this file, which is empty, the content of another.
  void copy_from(const File& source);

  void resize(int64_t bytes);

  // Starts sending a written range to the disk, so that dirty pages do not pile up until `sync`.
  void start_sync(int64_t offset, int64_t bytes);
  // Returns once all that was written is durable. Some file systems report a full disk only here.
  void sync();

  // Only a hint: starts bringing a range from the disk, without waiting for it.
  void read_ahead(int64_t offset, int64_t bytes) const;
  // Only a hint: the next read comes from the disk, if the file was synced.
  void drop_cached_pages() const;

  // False if someone else holds the lock. It ends with this object or the process, so it is never stale.
  bool try_lock();
  // Waits for the holder of the lock, and then keeps others from taking it. Any number of readers may do so at once.
  void lock_shared() const;

 private:
  int descriptor_;
  std::filesystem::path path_;
};

// The text of errno.
std::string last_error();

// Refuses a file of `size` bytes if that is more than `max_bytes`.
void require_small_file(const std::filesystem::path& path, int64_t size, int64_t max_bytes);

// The whole of a small file. Refuses one of more than `max_bytes`.
std::string read_text(const std::filesystem::path& path, int64_t max_bytes);

// Writes the whole of a file and makes its content durable. Not atomic: see replace.h.
void write_text(const std::filesystem::path& path, std::string_view text);

// Refuses unless the disk that holds `path`, which need not exist yet, has room for `bytes` of `what`.
void require_free_disk(const std::filesystem::path& path, int64_t bytes, std::string_view what);

}  // namespace spillway

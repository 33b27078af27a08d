#include "runtime/io/file.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <system_error>
#include <utility>

#include "runtime/base/error.h"
#include "runtime/base/hash.h"
#include "runtime/base/units.h"
#include "runtime/io/free_disk.h"

namespace spillway {
namespace {

namespace fs = std::filesystem;

[[noreturn]] void fail_with_errno(std::string_view verb, const fs::path& path) {
  const int code = errno;
  const bool full = code == ENOSPC || code == EDQUOT;
  fail("cannot {} {}: {}{}", verb, path.string(), std::generic_category().message(code),
       full ? "; free some space, or write to another disk" : "");
}

struct stat status_of(int descriptor, const fs::path& path) {
  struct stat status = {};
  if (fstat(descriptor, &status) != 0) fail_with_errno("examine", path);
  return status;
}

}  // namespace

File::File(int descriptor, fs::path path) : descriptor_(descriptor), path_(std::move(path)) {}

File::File(File&& other) noexcept : descriptor_(std::exchange(other.descriptor_, -1)), path_(std::move(other.path_)) {}

File& File::operator=(File&& other) noexcept {
  std::swap(descriptor_, other.descriptor_);
  std::swap(path_, other.path_);
  return *this;
}

File::~File() {
  if (descriptor_ >= 0) close(descriptor_);
}

File File::open(const fs::path& path) {
  // Without O_NONBLOCK a named pipe would hang here instead of being refused. Regular files ignore it.
  const int descriptor = ::open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK);
  if (descriptor < 0) {
    const int code = errno;
    std::error_code not_a_link;
    const fs::path target = fs::read_symlink(path, not_a_link);
    if (code == ENOENT && !not_a_link) {
      refuse("{} is a symbolic link to {}, which does not exist; copy or download the file itself", path.string(),
             target.string());
    }
    refuse("cannot read {}: {}", path.string(), std::generic_category().message(code));
  }
  File file(descriptor, path);
  if (!S_ISREG(status_of(descriptor, path).st_mode)) refuse("cannot read {}: it is not a regular file", path.string());
  return file;
}

File File::create(const fs::path& path) {
  const int descriptor = ::open(path.c_str(), O_RDWR | O_CREAT | O_TRUNC | O_CLOEXEC, 0666);
  if (descriptor < 0) fail_with_errno("create", path);
  return {descriptor, path};
}

File File::open_folder(const fs::path& path) {
  const int descriptor = ::open(path.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC);
  if (descriptor < 0) fail_with_errno("open", path);
  return {descriptor, path};
}

File File::in_memory() {
  const int descriptor = memfd_create("spillway", MFD_CLOEXEC);
  if (descriptor < 0) fail_with_errno("create", "a file in memory");
  return {descriptor, "a file in memory"};
}

File File::temporary() {
  std::error_code error;
  const fs::path folder = fs::temp_directory_path(error);
  if (error) refuse("no folder for temporary files: {}; set TMPDIR", error.message());
  std::string name = (folder / "spillway-XXXXXX").string();
  const int descriptor = mkostemp(name.data(), O_CLOEXEC);
  if (descriptor < 0) refuse("cannot write in {}: {}; set TMPDIR to another folder", folder.string(), last_error());
  unlink(name.c_str());
  return {descriptor, name};
}

int64_t File::size() const { return status_of(descriptor_, path_).st_size; }

int64_t File::modified_nanoseconds() const {
  const timespec time = status_of(descriptor_, path_).st_mtim;
  return time.tv_sec * 1'000'000'000 + time.tv_nsec;
}

std::string File::read_up_to(int64_t offset, int64_t bytes) const {
  std::string content(bytes, '\0');
  int64_t filled = 0;
  while (filled < bytes) {
    const ssize_t done = pread(descriptor_, content.data() + filled, bytes - filled, offset + filled);
    if (done < 0 && errno == EINTR) continue;
    if (done < 0) fail_with_errno("read", path_);
    if (done == 0) break;
    filled += done;
  }
  content.resize(filled);
  return content;
}

uint64_t File::hash(int64_t offset) const {
  Hash hash;
  for (std::string block; !(block = read_up_to(offset, 64 * kKiB)).empty(); offset += std::ssize(block))
    hash.add(block);
  return hash.value();
}

void File::copy_from(const File& source) {
  // Where the file system can, the two share their blocks until one is written. The loop below does all the rest.
  off64_t from = 0;
  off64_t to = 0;
  while (copy_file_range(source.descriptor_, &from, descriptor_, &to, kGiB, 0) > 0) continue;
  for (std::string block; !(block = source.read_up_to(to, kMiB)).empty(); to += std::ssize(block)) write(to, block);
}

void File::read(int64_t offset, std::span<std::byte> out) const {
  while (!out.empty()) {
    const ssize_t done = pread(descriptor_, out.data(), out.size(), offset);
    if (done < 0 && errno == EINTR) continue;
    if (done < 0) fail_with_errno("read", path_);
    if (done == 0) fail("cannot read {}: it has {} bytes, not {}", path_.string(), size(), offset + out.size());
    offset += done;
    out = out.subspan(done);
  }
}

void File::write(int64_t offset, std::span<const std::byte> bytes) {
  while (!bytes.empty()) {
    const ssize_t done = pwrite(descriptor_, bytes.data(), bytes.size(), offset);
    if (done < 0 && errno == EINTR) continue;
    if (done == 0) errno = ENOSPC;
    if (done <= 0) fail_with_errno("write", path_);
    offset += done;
    bytes = bytes.subspan(done);
  }
}

void File::resize(int64_t bytes) {
  if (ftruncate(descriptor_, bytes) != 0) fail_with_errno("write", path_);
}

void File::start_sync(int64_t offset, int64_t bytes) {
  // Only a hint: `sync` reports what goes wrong.
  if (bytes > 0) sync_file_range(descriptor_, offset, bytes, SYNC_FILE_RANGE_WRITE);
}

void File::sync() {
  // EINVAL: this file system has nothing to sync, as some say of folders.
  if (fsync(descriptor_) != 0 && errno != EINVAL) fail_with_errno("write", path_);
}

void File::read_ahead(int64_t offset, int64_t bytes) const {
  constexpr int64_t kPiece = 128 * kKiB;  // Linux cuts a request at the device's window, which may be this small.
  for (int64_t at = offset; at < offset + bytes; at += kPiece) {
    posix_fadvise(descriptor_, at, std::min(kPiece, offset + bytes - at), POSIX_FADV_WILLNEED);
  }
}

void File::drop_cached_pages() const { posix_fadvise(descriptor_, 0, 0, POSIX_FADV_DONTNEED); }

bool File::try_lock() {
  // A file system with no locks gives other errors, and must not stop the work.
  return flock(descriptor_, LOCK_EX | LOCK_NB) == 0 || errno != EWOULDBLOCK;
}

void File::lock_shared() const {
  while (flock(descriptor_, LOCK_SH) != 0 && errno == EINTR) continue;
}

std::string last_error() { return std::generic_category().message(errno); }

void require_small_file(const fs::path& path, int64_t size, int64_t max_bytes) {
  if (size > max_bytes) {
    refuse("{} has {}, above the limit of {}; check that it is the right file", path.string(), format_bytes(size),
           format_bytes(max_bytes));
  }
}

std::string read_text(const fs::path& path, int64_t max_bytes) {
  const File file = File::open(path);
  const int64_t size = file.size();
  require_small_file(path, size, max_bytes);
  std::string text(size, '\0');
  file.read(0, std::as_writable_bytes(std::span(text)));
  return text;
}

void write_text(const fs::path& path, std::string_view text) {
  File file = File::create(path);
  file.write(0, text);
  file.sync();
}

void require_free_disk(const fs::path& path, int64_t bytes, std::string_view what) {
  const std::optional<int64_t> free = free_disk_bytes(path);
  if (!free || *free >= bytes) return;
  refuse("{} needs {} at {}, where {} is free; free some space, or write to another disk", what, format_bytes(bytes),
         path.string(), format_bytes(*free));
}

}  // namespace spillway

#include "runtime/io/lock_file.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <chrono>
#include <thread>

#include "runtime/base/error.h"

namespace spillway {
namespace {

// The last holder may have removed the file between our opening and our locking it.
bool still_has_its_name(const File& file) {
  struct stat named = {};
  struct stat held = {};
  if (lstat(file.path().c_str(), &named) != 0 || fstat(file.descriptor(), &held) != 0) return false;
  return named.st_dev == held.st_dev && named.st_ino == held.st_ino;
}

}  // namespace

std::optional<LockFile> LockFile::try_take(const std::filesystem::path& path) {
  // The limit is for file systems whose files have no lasting numbers.
  for (int attempts_left = 10;; --attempts_left) {
    const int descriptor = open(path.c_str(), O_RDWR | O_CREAT | O_NOFOLLOW | O_CLOEXEC, 0666);
    if (descriptor < 0) refuse("cannot write in {}: {}", path.parent_path().string(), last_error());
    File file(descriptor, path);
    if (!file.try_lock()) return std::nullopt;
    if (still_has_its_name(file) || attempts_left == 0) return LockFile(std::move(file));
  }
}

LockFile LockFile::take(const std::filesystem::path& path) {
  while (true) {
    if (std::optional<LockFile> lock = try_take(path)) return std::move(*lock);
    std::this_thread::sleep_for(std::chrono::milliseconds(50));
  }
}

LockFile::~LockFile() {
  if (file_.descriptor() >= 0 && still_has_its_name(file_)) unlink(file_.path().c_str());
}

}  // namespace spillway

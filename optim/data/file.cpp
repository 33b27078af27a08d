#include "optim/data/file.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <system_error>

#include "runtime/base/error.h"
#include "runtime/base/hash.h"
#include "runtime/base/units.h"

namespace spillway::data {
namespace {

struct stat status(const File& file) {
  struct stat result {};
  if (fstat(file.descriptor(), &result) != 0) fail("cannot examine {}: {}", file.name(), last_error());
  return result;
}

File create(const std::filesystem::path& path, const std::string& name) {
  const int descriptor = ::open(path.c_str(), O_RDWR | O_CREAT | O_TRUNC | O_NOFOLLOW | O_CLOEXEC, 0666);
  if (descriptor < 0) refuse("cannot write {}: {}", name, last_error());
  return {descriptor, name};
}

}  // namespace

std::string last_error() { return std::generic_category().message(errno); }

File::~File() {
  if (descriptor_ >= 0) close(descriptor_);
}

File File::open(const std::filesystem::path& path) {
  // Non-blocking, or opening a named pipe would wait for a writer.
  const int descriptor = ::open(path.c_str(), O_RDONLY | O_NONBLOCK | O_CLOEXEC);
  if (descriptor < 0) refuse("cannot read {}: {}", path.string(), last_error());
  File file(descriptor, path.string());
  const mode_t mode = status(file).st_mode;
  if (S_ISDIR(mode)) refuse("{} is a folder; name one file, joining several with cat if need be", file.name());
  if (!S_ISREG(mode)) refuse("{} is a pipe or a device, which cannot be read twice; save it to a file", file.name());
  return file;
}

File File::in_memory() {
  const int descriptor = memfd_create("spillway", MFD_CLOEXEC);
  if (descriptor < 0) fail("cannot make a file in memory: {}", last_error());
  return {descriptor, "a file in memory"};
}

File File::temporary() {
  std::error_code error;
  const std::filesystem::path folder = std::filesystem::temp_directory_path(error);
  if (error) refuse("no folder for temporary files: {}; set TMPDIR", error.message());
  std::string name = (folder / "spillway-XXXXXX").string();
  const int descriptor = mkostemp(name.data(), O_CLOEXEC);
  if (descriptor < 0) refuse("cannot write in {}: {}; set TMPDIR to another folder", folder.string(), last_error());
  unlink(name.c_str());
  return {descriptor, name};
}

int64_t File::size() const { return status(*this).st_size; }

int64_t File::modified_nanoseconds() const {
  const timespec time = status(*this).st_mtim;
  return time.tv_sec * 1'000'000'000 + time.tv_nsec;
}

std::string File::read(int64_t offset, int64_t bytes) const {
  std::string content(bytes, '\0');
  int64_t done = 0;
  while (done < bytes) {
    const ssize_t got = pread(descriptor_, content.data() + done, bytes - done, offset + done);
    if (got < 0 && errno == EINTR) continue;
    if (got < 0) refuse("cannot read {}: {}", name_, last_error());
    if (got == 0) break;
    done += got;
  }
  content.resize(done);
  return content;
}

void File::write(int64_t offset, std::string_view bytes) const {
  while (!bytes.empty()) {
    const ssize_t put = pwrite(descriptor_, bytes.data(), bytes.size(), offset);
    if (put < 0 && errno == EINTR) continue;
    if (put < 0) refuse("cannot write {}: {}", name_, last_error());
    bytes.remove_prefix(put);
    offset += put;
  }
}

uint64_t File::hash(int64_t offset) const {
  Hash hash;
  for (std::string block; !(block = read(offset, 64 * kKiB)).empty(); offset += std::ssize(block)) hash.add(block);
  return hash.value();
}

PendingFile::PendingFile(std::filesystem::path destination, std::filesystem::path meanwhile)
    : destination_(std::move(destination)),
      meanwhile_(std::move(meanwhile)),
      file_(create(meanwhile_, destination_.string())) {}

PendingFile::~PendingFile() {
  if (!committed_) unlink(meanwhile_.c_str());
}

void PendingFile::commit() {
  if (fsync(file_.descriptor()) != 0 || rename(meanwhile_.c_str(), destination_.c_str()) != 0) {
    refuse("cannot write {}: {}", destination_.string(), last_error());
  }
  committed_ = true;
}

}  // namespace spillway::data

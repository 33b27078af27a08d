#include "runtime/io/spill_file.h"

#include <fcntl.h>
#include <linux/magic.h>
#include <sys/stat.h>
#include <sys/statfs.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstdlib>
#include <functional>
#include <string>
#include <system_error>

#include "runtime/base/error.h"
#include "runtime/base/numeric.h"
#include "runtime/base/units.h"
#include "runtime/io/free_disk.h"

namespace spillway {
namespace {

namespace fs = std::filesystem;

// The kernel cuts each call into many requests, so this keeps an array of NVMe drives busy.
constexpr int kThreads = 8;
constexpr int64_t kLeastPart = kMiB;
constexpr int64_t kMostPart = 8 * kMiB;
constexpr int64_t kBufferBytes = 512 * kKiB;

int64_t within_block(const std::byte* address) {
  return static_cast<int64_t>(reinterpret_cast<uintptr_t>(address) % kDiskBlock);
}

File create_in(const fs::path& folder) {
  if (folder.empty()) refuse("this placement uses the disk, and no folder was given for that; give --offload-dir");
  std::error_code error;
  fs::create_directories(folder, error);
  if (error) refuse("cannot make the folder {}: {}; give another --offload-dir", folder.string(), error.message());
  int descriptor = open(folder.c_str(), O_TMPFILE | O_RDWR | O_EXCL | O_CLOEXEC, 0600);
  if (descriptor < 0) {  // Network file systems and some sandboxes cannot make a file without a name.
    std::string name = (folder / "spillway-XXXXXX").string();
    descriptor = mkostemp(name.data(), O_CLOEXEC);
    if (descriptor < 0) refuse("cannot write in {}: {}; give another --offload-dir", folder.string(), last_error());
    unlink(name.c_str());
  }
  return {descriptor, "the spill file in " + folder.string()};
}

// Calls body(begin, end, member, direct) for runs that cover the range, on the crew's threads. No two runs share a
// block. A direct one is whole blocks at an aligned address, and the blocks of any other fit a buffer.
template <class Body>
void for_each_run(Crew& crew, int64_t offset, std::span<const std::byte> memory, const Body& body) {
  if (memory.empty()) return;
  const int64_t start = offset / kDiskBlock * kDiskBlock;
  const int64_t stop = offset + std::ssize(memory);
  const int64_t part_bytes =
      std::clamp(round_up(ceil_div<int64_t>(stop - start, kThreads), kLeastPart), kLeastPart, kMostPart);
  const bool congruent = within_block(memory.data()) == offset - start;
  const auto run_part = [&](int64_t part, int member) {
    const int64_t last = std::min(stop, start + (part + 1) * part_bytes);
    for (int64_t begin = std::max(offset, start + part * part_bytes); begin < last;) {
      const int64_t block = begin / kDiskBlock * kDiskBlock;
      const bool direct = congruent && begin == block && last - begin >= kDiskBlock;
      const int64_t end =
          direct ? last / kDiskBlock * kDiskBlock : std::min(last, block + (congruent ? kDiskBlock : kBufferBytes));
      body(begin, end, member, direct);
      begin = end;
    }
  };
  crew.run(ceil_div(stop - start, part_bytes), std::cref(run_part));
}

}  // namespace

DiskInfo examine_disk(const fs::path& folder) {
  const fs::path existing = nearest_existing(folder);
  struct statfs system = {};
  struct stat status = {};
  if (statfs(existing.c_str(), &system) != 0 || stat(existing.c_str(), &status) != 0)
    refuse("cannot examine {}: {}; give another --offload-dir", existing.string(), last_error());
  if (!S_ISDIR(status.st_mode)) refuse("{} is not a folder; give another --offload-dir", existing.string());
  return {free_disk_bytes(existing).value_or(INT64_MAX), system.f_type == TMPFS_MAGIC || system.f_type == RAMFS_MAGIC,
          status.st_dev << 40 ^ system.f_blocks};
}

SpillFile::Direction::Direction() : buffers(kThreads * kBufferBytes + kDiskBlock), crew(kThreads) {}

std::span<std::byte> SpillFile::Direction::buffer(int member) {
  return std::span(buffers).subspan(kDiskBlock - within_block(buffers.data()) + member * kBufferBytes, kBufferBytes);
}

SpillFile::SpillFile(const fs::path& folder, int64_t bytes) : file_(create_in(folder)) {
  // Asking for too much would fill the disk for a moment, under everyone else who writes there.
  require_free_disk(folder, bytes, "the offloaded state");
  if (const int code = posix_fallocate(file_.descriptor(), 0, round_up(bytes, kDiskBlock)); code != 0) {
    refuse("cannot take {} for the offloaded state at {}: {}; free some space, or give another --offload-dir",
           format_bytes(bytes), folder.string(), std::generic_category().message(code));
  }
  // Only now, since the C library takes room by writing single bytes where the file system has no other way.
  direct_ = fcntl(file_.descriptor(), F_SETFL, O_DIRECT) == 0;
  if (!direct_) posix_fadvise(file_.descriptor(), 0, 0, POSIX_FADV_RANDOM);
}

void SpillFile::read_blocks(int64_t offset, std::span<std::byte> out) const {
  file_.read(offset, out);
  if (!direct_) posix_fadvise(file_.descriptor(), offset, std::ssize(out), POSIX_FADV_DONTNEED);
}

void SpillFile::write_blocks(int64_t offset, std::span<const std::byte> bytes) {
  file_.write(offset, bytes);
  if (direct_) return;
  file_.sync();  // Only clean pages can be dropped, and an error may show no sooner.
  posix_fadvise(file_.descriptor(), offset, std::ssize(bytes), POSIX_FADV_DONTNEED);
}

void SpillFile::read(int64_t offset, std::span<std::byte> out) {
  for_each_run(readers_.crew, offset, out, [&](int64_t begin, int64_t end, int member, bool direct) {
    const std::span run = out.subspan(begin - offset, end - begin);
    if (direct) return read_blocks(begin, run);
    const int64_t head = begin % kDiskBlock;
    const std::span blocks = readers_.buffer(member).first(round_up(head + end - begin, kDiskBlock));
    read_blocks(begin - head, blocks);
    std::ranges::copy(blocks.subspan(head, run.size()), run.begin());
  });
}

void SpillFile::write(int64_t offset, std::span<const std::byte> bytes) {
  for_each_run(writers_.crew, offset, bytes, [&](int64_t begin, int64_t end, int member, bool direct) {
    const std::span run = bytes.subspan(begin - offset, end - begin);
    if (direct) return write_blocks(begin, run);
    const int64_t head = begin % kDiskBlock;
    const std::span blocks = writers_.buffer(member).first(round_up(head + end - begin, kDiskBlock));
    if (head > 0) read_blocks(begin - head, blocks.first(kDiskBlock));
    if (end % kDiskBlock > 0) read_blocks(end - end % kDiskBlock, blocks.last(kDiskBlock));
    std::ranges::copy(run, blocks.begin() + head);
    write_blocks(begin - head, blocks);
  });
}

}  // namespace spillway

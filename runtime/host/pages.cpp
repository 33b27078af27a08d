#include <sys/mman.h>
#include <unistd.h>

#include <cerrno>
#include <system_error>

#include "runtime/base/error.h"
#include "runtime/base/numeric.h"
#include "runtime/base/units.h"
#include "runtime/host/host.h"
#include "runtime/host/parallel.h"

namespace spillway {
namespace {

constexpr int64_t kHugePage = 2 * kMiB;
constexpr int64_t kTouchBlock = 8 * kHugePage;  // Whole huge pages, so that no two threads fault on the same one.

int64_t page_size() { return sysconf(_SC_PAGESIZE); }

// mmap aligns only to a page, so this maps more and gives back both ends. `length` is a multiple of the page size.
std::byte* map_aligned(int64_t length) {
  void* mapped = mmap(nullptr, length + kHugePage, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (mapped == MAP_FAILED) {
    const std::string cause = std::generic_category().message(errno);
    refuse("cannot map {} of host memory: {}; offload less, or free memory or raise `ulimit -v`", format_bytes(length),
           cause);
  }
  const auto address = reinterpret_cast<intptr_t>(mapped);
  const int64_t head = round_up(address, kHugePage) - address;
  std::byte* data = static_cast<std::byte*>(mapped) + head;
  if (head > 0) munmap(mapped, head);
  munmap(data + length, kHugePage - head);
  return data;
}

void touch(std::byte* data, int64_t length) {
#ifdef MADV_POPULATE_WRITE
  if (madvise(data, length, MADV_POPULATE_WRITE) == 0) return;  // Linux 5.14 and later: no trap for each page.
#endif
  const int64_t page = page_size();
  volatile std::byte* pages = data;
  for (int64_t offset = 0; offset < length; offset += page) pages[offset] = std::byte{0};
}

}  // namespace

HostPages::HostPages(int64_t bytes, const Topology& topology) : bytes_(bytes) {
  if (bytes < 0) fail("cannot map {} bytes of host memory", bytes);
  if (bytes == 0) return;
  const int64_t length = round_up(bytes, page_size());
  data_ = map_aligned(length);
  madvise(data_, length, MADV_HUGEPAGE);  // A kernel without huge pages declines, and small ones serve.
  topology.bind_memory(data_, length);
  parallel_blocks(length, kTouchBlock, [&](int64_t begin, int64_t end) { touch(data_ + begin, end - begin); });
}

HostPages::~HostPages() {
  if (data_ != nullptr) munmap(data_, bytes_);
}

}  // namespace spillway

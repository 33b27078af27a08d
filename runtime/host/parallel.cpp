#include "runtime/host/parallel.h"

#include <oneapi/tbb/global_control.h>
#include <oneapi/tbb/parallel_for.h>
#include <oneapi/tbb/task_arena.h>

#include <algorithm>

#include "runtime/base/numeric.h"

namespace spillway {

ThreadLimit::ThreadLimit(int threads)
    : control_(std::make_shared<tbb::global_control>(tbb::global_control::max_allowed_parallelism, threads)) {}

void detail::for_each_block(int64_t count, int64_t block, BlockBody call, const void* body) {
  const int64_t blocks = ceil_div(count, block);
  const auto run = [&](int64_t index) { call(body, index * block, std::min(count, (index + 1) * block)); };
#ifdef __SANITIZE_THREAD__
  // ThreadSanitizer cannot see the synchronisation inside a prebuilt oneTBB. The streams still run as threads.
  const bool serial = true;
#else
  const bool serial = blocks <= 1;
#endif
  if (serial) {
    for (int64_t index = 0; index < blocks; ++index) run(index);
  } else {
    // Isolated, so that a caller who holds a lock is not handed an outer task that wants it.
    tbb::this_task_arena::isolate([&] { tbb::parallel_for(int64_t{0}, blocks, run); });
  }
}

}  // namespace spillway

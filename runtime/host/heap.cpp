#include "runtime/host/heap.h"

#include <malloc.h>

#include <cstddef>

// The program has jemalloc, and whoever loads the library may not.
extern "C" [[gnu::weak]] int mallctl(const char* name, void* old, size_t* old_bytes, void* given, size_t given_bytes);

namespace spillway {

void release_free_heap() {
  if (mallctl != nullptr) mallctl("arena.4096.purge", nullptr, nullptr, nullptr, 0);  // 4096 stands for all arenas.
  malloc_trim(0);
}

}  // namespace spillway

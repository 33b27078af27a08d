#pragma once

namespace spillway {

// Hands the heap's unused pages back to the system, which an idle thread's arena would otherwise keep for good.
void release_free_heap();

}  // namespace spillway

#pragma once

// Places in shared memory that one warp fills and the others empty, in the same order.

#include <cuda.h>

#include "runtime/cuda/tiles.cuh"

namespace spillway::mma {

struct Slot {
  uint32_t data;
  uint32_t barriers;  // One that says that it is full, then one that says that it is empty.

  // Has the copy engine bring the box of `map` that starts at this row and panel, or column.
  __device__ void load(const CUtensorMap& map, int row, int panel, int offset = 0, int column = 0) const {
    asm volatile(
        "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%5, %2, %3}], [%4];" ::
            "r"(data + offset),
        "l"(&map), "r"(row), "r"(panel), "r"(barriers), "r"(column)
        : "memory");
  }

  // The same into both blocks of a pair.
  __device__ void load_for_pair(const CUtensorMap& map, int row, int panel, int offset, int column = 0) const {
    asm volatile(
        "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster "
        "[%0], [%1, {%6, %2, %3}], [%4], %5;" ::"r"(data + offset),
        "l"(&map), "r"(row), "r"(panel), "r"(barriers), "h"(uint16_t{3}), "r"(column)
        : "memory");
  }

  __device__ void is_full_after(int loaded_bytes) const {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barriers), "r"(loaded_bytes)
                 : "memory");
  }

  __device__ void is_full_after_own_copies() const {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(barriers) : "memory");
  }

  // Each reading warp calls this once.
  __device__ void release() const {
    __syncwarp();
    asm volatile(
        "{ .reg .pred first; setp.eq.s32 first, %1, 0; @first mbarrier.arrive.shared::cta.b64 _, [%0]; }" ::"r"(
            barriers + 8),
        "r"(lane())
        : "memory");
  }

  // The same where both blocks of a pair wait for the readers of both.
  __device__ void release_to_pair() const {
    __syncwarp();
    asm volatile(
        "{ .reg .pred first; .reg .b32 there; setp.lt.s32 first, %1, 2; "
        "@first mapa.shared::cluster.u32 there, %0, %1; @first mbarrier.arrive.shared::cluster.b64 _, [there]; }" ::"r"(
            barriers + 8),
        "r"(lane())
        : "memory");
  }
};

// Each thread has its own count of the slots that it has taken.
template <int kSlots, int kSlotBytes>
class Ring {
 public:
  static constexpr int kBytes = kSlots * kSlotBytes;
  static constexpr int kBarrierBytes = kSlots * 16;

  __device__ Ring(uint32_t data, uint32_t barriers) : data_(data), barriers_(barriers) {}

  __device__ void prepare(int filling_threads, int reading_warps) const {
    for (int i = 0; i < 2 * kSlots; ++i) {
      asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barriers_ + 8 * i),
                   "r"(i % 2 == 0 ? filling_threads : reading_warps)
                   : "memory");
    }
  }

  __device__ Slot next_empty() { return next(8, 1); }
  __device__ Slot next_full() { return next(0, 0); }

 private:
  __device__ Slot next(int barrier, int rounds_ago) {
    const Slot slot{data_ + index_ * kSlotBytes, barriers_ + index_ * 16};
    asm volatile(
        "{ .reg .pred done; again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1; @!done bra again; }" ::"r"(
            slot.barriers + barrier),
        "r"(parity_ ^ rounds_ago)
        : "memory");
    if (++index_ == kSlots) {
      index_ = 0;
      parity_ ^= 1;
    }
    return slot;
  }

  uint32_t data_, barriers_;
  int index_ = 0;
  int parity_ = 0;
};

}  // namespace spillway::mma

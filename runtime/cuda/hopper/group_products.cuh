#pragma once

// Hopper's products. A group of four warps makes 64 rows of one, while its threads go on.
//
// A tile in shared memory consists of panels of 64 columns, whose pieces have swapped places as the copy engine leaves
// them. It starts at a multiple of 1,024 bytes.

#include "runtime/cuda/tile_maps.h"
#include "runtime/cuda/tiles.cuh"

namespace spillway::mma {

constexpr int kGroupThreads = 128;

// How a product finds a tile of kRows rows, from some row on.
template <int kRows>
class TileView {
 public:
  __device__ explicit TileView(uint32_t start) : low_(start / 16 | kPanelBytes / 16 << 16) {}

  __device__ uint64_t at(int row, int column) const {
    constexpr uint64_t kSwizzled = uint64_t{1} << 62;
    constexpr uint64_t kEightRows = uint64_t{8 * kPanelRowBytes / 16} << 32;
    const int bytes = column / kPanelWidth * kPanelBytes + row * kPanelRowBytes + column % kPanelWidth * 2;
    return kSwizzled | kEightRows | (low_ + bytes / 16);
  }

 private:
  static constexpr int kPanelBytes = kRows * kPanelRowBytes;

  uint32_t low_;
};

// The instruction names each register of its sums.
// clang-format off
#define SPILLWAY_SUMS_4(i) "+f"(sums[i][0]), "+f"(sums[i][1]), "+f"(sums[i][2]), "+f"(sums[i][3])
#define SPILLWAY_SUMS_16(i) SPILLWAY_SUMS_4(i), SPILLWAY_SUMS_4(i + 1), SPILLWAY_SUMS_4(i + 2), SPILLWAY_SUMS_4(i + 3)
#define SPILLWAY_SUMS_OF_32 SPILLWAY_SUMS_16(0)
#define SPILLWAY_SUMS_OF_64 SPILLWAY_SUMS_16(0), SPILLWAY_SUMS_16(4)
#define SPILLWAY_SUMS_OF_128 SPILLWAY_SUMS_OF_64, SPILLWAY_SUMS_16(8), SPILLWAY_SUMS_16(12)
#define SPILLWAY_SUMS_OF_256 SPILLWAY_SUMS_OF_128, \
  SPILLWAY_SUMS_16(16), SPILLWAY_SUMS_16(20), SPILLWAY_SUMS_16(24), SPILLWAY_SUMS_16(28)
#define SPILLWAY_NAMES_OF_32 "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15"
#define SPILLWAY_NAMES_OF_64 SPILLWAY_NAMES_OF_32 ", " \
  "%16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define SPILLWAY_NAMES_OF_128 SPILLWAY_NAMES_OF_64 ", " \
  "%32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, " \
  "%48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define SPILLWAY_NAMES_OF_256 SPILLWAY_NAMES_OF_128 ", " \
  "%64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79, " \
  "%80, %81, %82, %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95, " \
  "%96, %97, %98, %99, %100, %101, %102, %103, %104, %105, %106, %107, %108, %109, %110, %111, " \
  "%112, %113, %114, %115, %116, %117, %118, %119, %120, %121, %122, %123, %124, %125, %126, %127"
#define SPILLWAY_PRODUCT_OF(types, columns, rest, ...) \
  asm volatile("wgmma.mma_async.sync.aligned.m64n" #columns "k16.f32." types " {" SPILLWAY_NAMES_OF_##columns "}, " rest \
               : SPILLWAY_SUMS_OF_##columns : __VA_ARGS__)
#define SPILLWAY_PRODUCT(...) \
  if constexpr (std::is_same_v<T, Bf16>) SPILLWAY_PRODUCT_OF("bf16.bf16", __VA_ARGS__); \
  else SPILLWAY_PRODUCT_OF("f16.f16", __VA_ARGS__)
// clang-format on

// sums (+)= left * right^T, for 16 columns of two tiles.
template <class T, int kColumns, bool kAdds>
__device__ void start_step(float (*sums)[4], uint64_t left, uint64_t right) {
  if constexpr (kColumns == 32) {
    SPILLWAY_PRODUCT(32, "%16, %17, %18, 1, 1, 0, 0;", "l"(left), "l"(right), "n"(int{kAdds}));
  } else if constexpr (kColumns == 64) {
    SPILLWAY_PRODUCT(64, "%32, %33, %34, 1, 1, 0, 0;", "l"(left), "l"(right), "n"(int{kAdds}));
  } else {
    static_assert(kColumns == 128);
    SPILLWAY_PRODUCT(128, "%64, %65, %66, 1, 1, 0, 0;", "l"(left), "l"(right), "n"(int{kAdds}));
  }
}

// sums += left * right, for 16 rows of a tile.
template <class T, int kColumns>
__device__ void start_step(float (*sums)[4], const uint32_t (&left)[4], uint64_t right) {
  if constexpr (kColumns == 64) {
    SPILLWAY_PRODUCT(64, "{%32, %33, %34, %35}, %36, 1, 1, 1, 1;", "r"(left[0]), "r"(left[1]), "r"(left[2]),
                     "r"(left[3]), "l"(right));
  } else {
    static_assert(kColumns == 128);
    SPILLWAY_PRODUCT(128, "{%64, %65, %66, %67}, %68, 1, 1, 1, 1;", "r"(left[0]), "r"(left[1]), "r"(left[2]),
                     "r"(left[3]), "l"(right));
  }
}

// sums (+)= left * right, in bf16, for a depth of 16. That runs down the tiles that say so, and along the others' rows.
template <bool kLeftDown, bool kRightDown>
__device__ void start_wide_step(float (*sums)[4], uint64_t left, uint64_t right, bool adds) {
  asm volatile(
      "{ .reg .pred adds; setp.ne.s32 adds, %130, 0; wgmma.mma_async.sync.aligned.m64n256k16.f32.bf16.bf16 "
      "{" SPILLWAY_NAMES_OF_256 "}, %128, %129, adds, 1, 1, %131, %132; }"
      : SPILLWAY_SUMS_OF_256
      : "l"(left), "l"(right), "r"(int{adds}), "n"(int{kLeftDown}), "n"(int{kRightDown}));
}

// Between ordinary accesses to shared memory and those of products or the copy engine.
__device__ inline void fence_engines() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// The compiler does not know when a product touches its registers. This keeps it from moving their other uses.
template <int kColumns>
__device__ void pin(Fragment<1, kColumns>& sums) {
  sums.for_each([](float& sum, int, int) { asm volatile("" : "+f"(sum)::"memory"); });
}

__device__ inline void begin_product() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
__device__ inline void commit_product() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// Waits for all products but the last kUnderWay.
template <int kUnderWay, class... Results>
__device__ void finish_products(Results&... results) {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kUnderWay) : "memory");
  (pin(results), ...);
}

}  // namespace spillway::mma

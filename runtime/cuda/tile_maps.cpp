#include "runtime/cuda/tile_maps.h"

#include <array>

#include "runtime/base/error.h"
#include "runtime/cuda/check.h"

namespace spillway::mma {

// The program does not link the driver, so that it starts where there is none.
TileMaps::TileMaps() {
  constexpr const char* kName = "cuTensorMapEncodeTiled";
  void* function = nullptr;
#if CUDART_VERSION >= 12050
  check(cudaGetDriverEntryPointByVersion(kName, &function, 12000, cudaEnableDefault), kName);
#else
  check(cudaGetDriverEntryPoint(kName, &function, cudaEnableDefault), kName);
#endif
  if (function == nullptr) fail("the GPU's driver has no {}", kName);
  encode_ = reinterpret_cast<PFN_cuTensorMapEncodeTiled_v12000>(function);
}

CUtensorMap TileMaps::of(const Matrix& matrix, int tile_rows, int tile_panels) const {
  return of_runs(matrix, kPanelWidth, tile_rows, tile_panels);
}

CUtensorMap TileMaps::of_any_width(const Matrix& matrix, int tile_rows) const {
  return of_runs(matrix, matrix.cols, tile_rows, 1);
}

CUtensorMap TileMaps::of_runs(const Matrix& matrix, int64_t run_width, int tile_rows, int tile_panels) const {
  const std::array<cuuint64_t, 3> sizes = {static_cast<cuuint64_t>(run_width), static_cast<cuuint64_t>(matrix.rows),
                                           static_cast<cuuint64_t>(matrix.cols / run_width)};
  const std::array<cuuint64_t, 2> strides = {static_cast<cuuint64_t>(2 * matrix.stride),
                                             static_cast<cuuint64_t>(2 * run_width)};
  const std::array<cuuint32_t, 3> tile = {kPanelWidth, static_cast<cuuint32_t>(tile_rows),
                                          static_cast<cuuint32_t>(tile_panels)};
  const std::array<cuuint32_t, 3> steps = {1, 1, 1};
  CUtensorMap map;
  const CUresult status = encode_(&map, CU_TENSOR_MAP_DATA_TYPE_UINT16, 3, matrix.data, sizes.data(), strides.data(),
                                  tile.data(), steps.data(), CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
                                  CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (status != CUDA_SUCCESS) fail("the GPU's driver cannot map a matrix's tiles: error {}", static_cast<int>(status));
  return map;
}

}  // namespace spillway::mma

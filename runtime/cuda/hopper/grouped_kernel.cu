#if __has_include(<cutlass/cutlass.h>)
#include <cutlass/cutlass.h>
#include <cutlass/gemm/device/gemm_universal_adapter.h>

#include <cutlass/epilogue/collective/collective_builder.hpp>
#include <cutlass/gemm/collective/collective_builder.hpp>
#include <cutlass/gemm/group_array_problem_shape.hpp>
#include <cutlass/gemm/kernel/gemm_universal.hpp>
#endif

#include "runtime/cuda/hopper/grouped_kernel.h"

namespace spillway::hopper {

#ifdef CUTLASS_ARCH_MMA_MODIFIABLE_TMA_SM90_SUPPORTED

namespace {

using cutlass::bfloat16_t;
using cutlass::layout::ColumnMajor;
using cutlass::layout::RowMajor;
using Result = GroupedCall::Result;
using Sizes = cute::Shape<int, int, int>;

constexpr int kWide = 8;

// What the kernel reads of each expert. A stride is one number: the other two are constants of its type.
struct alignas(256) Scratch {
  std::byte descriptors[256 << 10];
  Sizes sizes[kMostGroups];
  const void* a[kMostGroups];
  const void* b[kMostGroups];
  void* out[kMostGroups];
  int64_t a_stride[kMostGroups];
  int64_t b_stride[kMostGroups];
  int64_t out_stride[kMostGroups];
};
static_assert(sizeof(Scratch) <= kScratchBytes);

// A block an expert.
__global__ void describe_kernel(GroupedCall call, Scratch* scratch) {
  const int group = blockIdx.x;
  const int expert = call.first_expert + group;
  __shared__ int first_slot;
  if (threadIdx.x == 0) first_slot = 0;
  __syncthreads();
  if (threadIdx.x < expert) atomicAdd(&first_slot, call.counts[threadIdx.x]);
  __syncthreads();
  const int slots = call.counts[expert];
  const int rows = call.rows;
  const int cols = call.cols;
  const int64_t weight_bytes_a_row = int64_t{cols} * (call.fp32_weights ? 4 : 2);
  std::byte* weights = call.weights + weight_bytes_a_row * rows * group;
  if (slots == 0 && call.result == Result::kWeightGradient && !call.accumulate) {
    for (int64_t i = threadIdx.x; i < weight_bytes_a_row * rows / 16; i += blockDim.x) {
      reinterpret_cast<int4*>(weights)[i] = {};
    }
  }
  if (threadIdx.x != 0) return;

  struct Operand {
    void* data;
    int64_t stride;
  };
  const Operand input{call.inputs + first_slot * call.input_stride, call.input_stride};
  const Operand output{call.outputs + first_slot * call.output_stride, call.output_stride};
  const Operand weight{weights, cols};
  const auto describe = [&](Sizes sizes, Operand a, Operand b, Operand out) {
    scratch->sizes[group] = sizes;
    scratch->a[group] = a.data;
    scratch->b[group] = b.data;
    scratch->out[group] = out.data;
    scratch->a_stride[group] = a.stride;
    scratch->b_stride[group] = b.stride;
    scratch->out_stride[group] = out.stride;
  };
  if (call.result == Result::kOutputs) describe({slots, rows, cols}, input, weight, output);
  if (call.result == Result::kInputGradient) describe({slots, cols, rows}, output, weight, input);
  // The kernel cannot sum over nothing, so an expert without slots gets no rows.
  if (call.result == Result::kWeightGradient) describe({slots > 0 ? rows : 0, cols, slots}, output, input, weight);
}

template <class Stride>
Stride* strides(int64_t* numbers) {
  static_assert(sizeof(Stride) == sizeof(int64_t));
  return reinterpret_cast<Stride*>(numbers);
}

constexpr int kTileCols = 256;

// Two blocks work together, on tiles one below the other or side by side.
template <class LayoutA, class LayoutB, class Out, bool kSideBySide = false>
struct GroupedKernel {
  using Tile = cute::Shape<cute::_128, cute::Int<kTileCols>, cute::_64>;
  using Cluster = cute::Shape<cute::Int<kSideBySide ? 1 : 2>, cute::Int<kSideBySide ? 2 : 1>, cute::_1>;
  using Addend = std::conditional_t<std::is_same_v<Out, float>, float, void>;
  using Epilogue = typename cutlass::epilogue::collective::CollectiveBuilder<
      cutlass::arch::Sm90, cutlass::arch::OpClassTensorOp, Tile, Cluster,
      cutlass::epilogue::collective::EpilogueTileAuto, float, float, Addend, RowMajor*, 16 / sizeof(Out), Out,
      RowMajor*, 16 / sizeof(Out), cutlass::epilogue::PtrArrayTmaWarpSpecializedCooperative,
      cutlass::epilogue::fusion::LinearCombination<Out, float, Addend>>::CollectiveOp;
  using Mainloop = typename cutlass::gemm::collective::CollectiveBuilder<
      cutlass::arch::Sm90, cutlass::arch::OpClassTensorOp, bfloat16_t, LayoutA*, kWide, bfloat16_t, LayoutB*, kWide,
      float, Tile, Cluster, cutlass::gemm::collective::StageCountAutoCarveout<sizeof(typename Epilogue::SharedStorage)>,
      cutlass::gemm::KernelPtrArrayTmaWarpSpecializedCooperative>::CollectiveOp;
  using Kernel = cutlass::gemm::kernel::GemmUniversal<cutlass::gemm::GroupProblemShape<Sizes>, Mainloop, Epilogue>;
  using Gemm = cutlass::gemm::device::GemmUniversalAdapter<Kernel>;

  static const char* launch(Scratch* scratch, int experts, bool accumulate, int multiprocessors, cudaStream_t stream) {
    typename Gemm::Arguments arguments{cutlass::gemm::GemmUniversalMode::kGrouped, {experts, scratch->sizes, nullptr}};
    arguments.mainloop = {
        reinterpret_cast<const bfloat16_t**>(scratch->a), strides<typename Kernel::InternalStrideA>(scratch->a_stride),
        reinterpret_cast<const bfloat16_t**>(scratch->b), strides<typename Kernel::InternalStrideB>(scratch->b_stride)};
    auto& epilogue = arguments.epilogue;
    epilogue.ptr_D = reinterpret_cast<Out**>(scratch->out);
    epilogue.dD = strides<typename Kernel::InternalStrideD>(scratch->out_stride);
    epilogue.dC = strides<typename Kernel::InternalStrideC>(scratch->out_stride);
    if constexpr (!std::is_void_v<Addend>) epilogue.ptr_C = const_cast<const float**>(epilogue.ptr_D);
    epilogue.thread.beta = accumulate ? 1 : 0;
    arguments.hw_info.sm_count = multiprocessors;
    const bool has_room = Gemm::get_workspace_size(arguments) <= sizeof scratch->descriptors;
    const cutlass::Status status = has_room ? Gemm()(arguments, scratch, stream) : cutlass::Status::kErrorWorkspaceNull;
    return status == cutlass::Status::kSuccess ? nullptr : cutlassGetStatusString(status);
  }
};

}  // namespace

bool has_grouped_kernel() { return true; }

const char* launch_grouped(const GroupedCall& call, void* scratch, int multiprocessors, cudaStream_t stream) {
  describe_kernel<<<call.experts, kMostGroups, 0, stream>>>(call, static_cast<Scratch*>(scratch));
  if (const cudaError_t status = cudaGetLastError(); status != cudaSuccess) return cudaGetErrorString(status);
  // Below each other, tiles round every expert's slots up to 256. Side by side they waste less, if they pair up well.
  const int across = ((call.result == Result::kOutputs ? call.rows : call.cols) + kTileCols - 1) / kTileCols;
  const bool side_by_side = across % 2 == 0 || across > 16;
  auto* launch = side_by_side ? GroupedKernel<RowMajor, ColumnMajor, bfloat16_t, true>::launch
                              : GroupedKernel<RowMajor, ColumnMajor, bfloat16_t>::launch;
  if (call.result == Result::kInputGradient) {
    launch = side_by_side ? GroupedKernel<RowMajor, RowMajor, bfloat16_t, true>::launch
                          : GroupedKernel<RowMajor, RowMajor, bfloat16_t>::launch;
  }
  if (call.result == Result::kWeightGradient) {
    launch = call.fp32_weights ? GroupedKernel<ColumnMajor, RowMajor, float>::launch
                               : GroupedKernel<ColumnMajor, RowMajor, bfloat16_t>::launch;
  }
  return launch(static_cast<Scratch*>(scratch), call.experts, call.accumulate, multiprocessors, stream);
}

#else

bool has_grouped_kernel() { return false; }

const char* launch_grouped(const GroupedCall& /*call*/, void* /*scratch*/, int /*multiprocessors*/,
                           cudaStream_t /*stream*/) {
  return "this build has no CUTLASS";
}

#endif

}  // namespace spillway::hopper

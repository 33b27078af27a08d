#if __has_include(<cutlass/cutlass.h>)
#include <cutlass/cutlass.h>
#include <cutlass/gemm/device/gemm_universal_adapter.h>

#include <cutlass/epilogue/collective/collective_builder.hpp>
#include <cutlass/gemm/collective/collective_builder.hpp>
#include <cutlass/gemm/group_array_problem_shape.hpp>
#include <cutlass/gemm/kernel/gemm_universal.hpp>
#endif

#include "runtime/cuda/hopper/fp8_grouped_kernel.h"

namespace spillway::hopper {

#ifdef CUTLASS_ARCH_MMA_MODIFIABLE_TMA_SM90_SUPPORTED

namespace {

using cutlass::bfloat16_t;
using cutlass::float_e4m3_t;
using cutlass::float_e5m2_t;
using cutlass::layout::ColumnMajor;
using cutlass::layout::RowMajor;
using Result = GroupedCall::Result;
using Sizes = cute::Shape<int, int, int>;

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
  float scale;
};
static_assert(sizeof(Scratch) <= kScratchBytes);

// A block an expert.
__global__ void describe_kernel(Fp8GroupedCall call, Scratch* scratch) {
  const int group = blockIdx.x;
  const int expert = call.first_expert + group;
  const bool of_weights = call.result == Result::kWeightGradient;
  __shared__ int first_slot;
  if (threadIdx.x == 0) first_slot = 0;
  __syncthreads();
  const int grain = of_weights ? call.run_grain : 1;
  if (threadIdx.x < expert) atomicAdd(&first_slot, (call.counts[threadIdx.x] + grain - 1) / grain * grain);
  __syncthreads();
  const int slots = call.counts[expert];
  const int64_t first_row = int64_t{group} * call.rows;
  const int64_t out_bytes_a_row = call.out_stride * (call.fp32_out ? 4 : 2);
  std::byte* out = call.out + (of_weights ? first_row : first_slot) * out_bytes_a_row;
  if (slots == 0 && of_weights && !call.accumulate) {
    for (int64_t i = threadIdx.x; i < out_bytes_a_row * call.rows / 16; i += blockDim.x) {
      reinterpret_cast<int4*>(out)[i] = {};
    }
  }
  if (threadIdx.x != 0) return;

  const auto describe = [&](Sizes sizes, int64_t a_offset, int64_t b_offset) {
    scratch->sizes[group] = sizes;
    scratch->a[group] = call.a.codes + a_offset;
    scratch->b[group] = call.b.codes + b_offset;
    scratch->out[group] = out;
    scratch->a_stride[group] = call.a.stride;
    scratch->b_stride[group] = call.b.stride;
    scratch->out_stride[group] = call.out_stride;
  };
  const int64_t own_slots = first_slot * call.a.stride;
  if (call.result == Result::kOutputs) describe({slots, call.rows, call.cols}, own_slots, first_row * call.b.stride);
  if (call.result == Result::kInputGradient) describe({slots, call.cols, call.rows}, own_slots, first_row);
  // The kernel cannot sum over nothing, so an expert without slots gets no rows.
  if (of_weights) {
    describe({slots > 0 ? call.rows : 0, call.cols, (slots + grain - 1) / grain * grain}, first_slot, first_slot);
  }
  if (group == 0) scratch->scale = *call.a.scale * *call.b.scale;
}

template <class Stride>
Stride* strides(int64_t* numbers) {
  static_assert(sizeof(Stride) == sizeof(int64_t));
  return reinterpret_cast<Stride*>(numbers);
}

// Sums stay in the tensor cores. An expert has few slots, and moving the sums to fp32 on the way would halve the tile
// and leave a weight's gradient hardly faster than in bf16.
template <class A, class Out>
struct GroupedKernel {
  using Tile = cute::Shape<cute::_128, cute::_256, cute::_128>;
  using Cluster = cute::Shape<cute::_2, cute::_1, cute::_1>;
  using Schedule = cutlass::gemm::KernelPtrArrayTmaWarpSpecializedCooperativeFP8FastAccum;
  using Addend = std::conditional_t<std::is_same_v<Out, float>, float, void>;
  using Epilogue = typename cutlass::epilogue::collective::CollectiveBuilder<
      cutlass::arch::Sm90, cutlass::arch::OpClassTensorOp, Tile, Cluster,
      cutlass::epilogue::collective::EpilogueTileAuto, float, float, Addend, RowMajor*, 16 / sizeof(Out), Out,
      RowMajor*, 16 / sizeof(Out), cutlass::epilogue::PtrArrayTmaWarpSpecializedCooperative,
      cutlass::epilogue::fusion::LinearCombination<Out, float, Addend>>::CollectiveOp;
  using Mainloop = typename cutlass::gemm::collective::CollectiveBuilder<
      cutlass::arch::Sm90, cutlass::arch::OpClassTensorOp, A, RowMajor*, 16, float_e4m3_t, ColumnMajor*, 16, float,
      Tile, Cluster, cutlass::gemm::collective::StageCountAutoCarveout<sizeof(typename Epilogue::SharedStorage)>,
      Schedule>::CollectiveOp;
  using Kernel = cutlass::gemm::kernel::GemmUniversal<cutlass::gemm::GroupProblemShape<Sizes>, Mainloop, Epilogue>;
  using Gemm = cutlass::gemm::device::GemmUniversalAdapter<Kernel>;

  static const char* launch(Scratch* scratch, int experts, bool accumulate, int multiprocessors, cudaStream_t stream) {
    typename Gemm::Arguments arguments{cutlass::gemm::GemmUniversalMode::kGrouped, {experts, scratch->sizes, nullptr}};
    arguments.mainloop = {reinterpret_cast<const A**>(scratch->a),
                          strides<typename Kernel::InternalStrideA>(scratch->a_stride),
                          reinterpret_cast<const float_e4m3_t**>(scratch->b),
                          strides<typename Kernel::InternalStrideB>(scratch->b_stride)};
    auto& epilogue = arguments.epilogue;
    epilogue.ptr_D = reinterpret_cast<Out**>(scratch->out);
    epilogue.dD = strides<typename Kernel::InternalStrideD>(scratch->out_stride);
    epilogue.dC = strides<typename Kernel::InternalStrideC>(scratch->out_stride);
    if constexpr (!std::is_void_v<Addend>) epilogue.ptr_C = const_cast<const float**>(epilogue.ptr_D);
    epilogue.thread.alpha_ptr = &scratch->scale;
    epilogue.thread.beta = accumulate ? 1 : 0;
    arguments.hw_info.sm_count = multiprocessors;
    const bool has_room = Gemm::get_workspace_size(arguments) <= sizeof scratch->descriptors;
    const cutlass::Status status = has_room ? Gemm()(arguments, scratch, stream) : cutlass::Status::kErrorWorkspaceNull;
    return status == cutlass::Status::kSuccess ? nullptr : cutlassGetStatusString(status);
  }
};

}  // namespace

const char* launch_grouped(const Fp8GroupedCall& call, void* scratch, int multiprocessors, cudaStream_t stream) {
  describe_kernel<<<call.experts, kMostGroups, 0, stream>>>(call, static_cast<Scratch*>(scratch));
  if (const cudaError_t status = cudaGetLastError(); status != cudaSuccess) return cudaGetErrorString(status);
  auto* launch = GroupedKernel<float_e5m2_t, bfloat16_t>::launch;
  if (call.result == Result::kOutputs) launch = GroupedKernel<float_e4m3_t, bfloat16_t>::launch;
  if (call.fp32_out) launch = GroupedKernel<float_e5m2_t, float>::launch;
  return launch(static_cast<Scratch*>(scratch), call.experts, call.accumulate, multiprocessors, stream);
}

#else

const char* launch_grouped(const Fp8GroupedCall& /*call*/, void* /*scratch*/, int /*multiprocessors*/,
                           cudaStream_t /*stream*/) {
  return "this build has no CUTLASS";
}

#endif

}  // namespace spillway::hopper

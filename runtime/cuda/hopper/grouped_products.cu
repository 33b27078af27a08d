#if __has_include(<cutlass/cutlass.h>)
#include <cutlass/cutlass.h>
#include <cutlass/gemm/device/gemm_universal_adapter.h>

#include <cutlass/epilogue/collective/collective_builder.hpp>
#include <cutlass/gemm/collective/collective_builder.hpp>
#include <cutlass/gemm/group_array_problem_shape.hpp>
#include <cutlass/gemm/kernel/gemm_universal.hpp>
#endif

#include "runtime/cuda/hopper/grouped_products.h"
#include "runtime/cuda/vectors.cuh"

namespace spillway {

#ifdef CUTLASS_ARCH_MMA_MODIFIABLE_TMA_SM90_SUPPORTED

namespace {

using cutlass::bfloat16_t;
using cutlass::layout::ColumnMajor;
using cutlass::layout::RowMajor;
using Result = ExpertProducts::Result;
using Sizes = cute::Shape<int, int, int>;

// A larger matrix does not stay in the cache, and fills the GPU by itself.
constexpr int64_t kMostElementsAnExpert = int64_t{1} << 24;

// What the kernel reads of each expert. A stride is one number: the other two are constants of its type.
struct alignas(256) Scratch {
  std::byte descriptors[256 << 10];
  Sizes sizes[kMostExperts];
  const void* a[kMostExperts];
  const void* b[kMostExperts];
  void* out[kMostExperts];
  int64_t a_stride[kMostExperts];
  int64_t b_stride[kMostExperts];
  int64_t out_stride[kMostExperts];
};

// A block an expert.
__global__ void describe_kernel(ExpertProducts products, int64_t weight_bytes_a_row, Scratch* scratch) {
  const int group = blockIdx.x;
  const int expert = products.first_expert + group;
  int first_slot = 0;
  for (int i = threadIdx.x; i < expert; i += blockDim.x) first_slot += products.counts[i];
  first_slot = join_row(first_slot, [](int a, int b) { return a + b; });
  const int slots = products.counts[expert];
  const auto rows = static_cast<int>(products.outputs.cols);
  const auto cols = static_cast<int>(products.inputs.cols);
  std::byte* weights = products.weights.data + weight_bytes_a_row * rows * group;
  if (slots == 0 && products.result == Result::kWeightGradient && !products.accumulate) {
    for (int64_t i = threadIdx.x; i < weight_bytes_a_row * rows / 16; i += blockDim.x) {
      reinterpret_cast<int4*>(weights)[i] = {};
    }
  }
  if (threadIdx.x != 0) return;

  struct Operand {
    void* data;
    int64_t stride;
  };
  const Operand input{products.inputs.row<Bf16>(first_slot), products.inputs.stride};
  const Operand output{products.outputs.row<Bf16>(first_slot), products.outputs.stride};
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
  if (products.result == Result::kOutputs) describe({slots, rows, cols}, input, weight, output);
  if (products.result == Result::kInputGradient) describe({slots, cols, rows}, output, weight, input);
  // The kernel cannot sum over nothing, so an expert without slots gets no rows.
  if (products.result == Result::kWeightGradient) describe({slots > 0 ? rows : 0, cols, slots}, output, input, weight);
}

template <class Stride>
Stride* strides(int64_t* numbers) {
  static_assert(sizeof(Stride) == sizeof(int64_t));
  return reinterpret_cast<Stride*>(numbers);
}

template <class LayoutA, class LayoutB, class Out>
struct GroupedKernel {
  using Tile = cute::Shape<cute::_128, cute::_256, cute::_64>;
  using Cluster = cute::Shape<cute::_2, cute::_1, cute::_1>;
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

  static void launch(Scratch* scratch, int experts, bool accumulate, int multiprocessors, cudaStream_t stream) {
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
    if (status != cutlass::Status::kSuccess) {
      check(cudaErrorInvalidValue, std::string("the experts' products: ") + cutlassGetStatusString(status));
    }
  }
};

bool suits(const ExpertProducts& products) {
  const Matrix& weights = products.weights;
  const bool wide_sum = products.result == Result::kWeightGradient && weights.type == DType::kFp32;
  return products.inputs.type == DType::kBf16 && (wide_sum || (weights.type == DType::kBf16 && !products.accumulate)) &&
         rows_aligned({products.inputs, products.outputs, weights}) && products.outputs.cols % kWide == 0 &&
         weights.stride == weights.cols && products.outputs.cols * weights.cols <= kMostElementsAnExpert;
}

}  // namespace

GroupedProducts::GroupedProducts(cudaStream_t stream) : stream_(stream) {
  const auto attribute = [](cudaDeviceAttr which) {
    int value = 0;
    check(cudaDeviceGetAttribute(&value, which, 0), "cudaDeviceGetAttribute");
    return value;
  };
  if (attribute(cudaDevAttrComputeCapabilityMajor) != 9) return;
  multiprocessors_ = attribute(cudaDevAttrMultiProcessorCount);
  void* scratch = nullptr;
  check(cudaMalloc(&scratch, sizeof(Scratch)), "allocating the experts' descriptions");
  scratch_.reset(scratch);
}

bool GroupedProducts::multiply(const ExpertProducts& products) {
  if (multiprocessors_ == 0 || !suits(products)) return false;
  auto* scratch = static_cast<Scratch*>(scratch_.get());
  const Matrix& weights = products.weights;
  const auto experts = static_cast<int>(weights.rows / products.outputs.cols);
  describe_kernel<<<experts, 1024, 0, stream_>>>(products, weights.cols * size_of(weights.type), scratch);
  check_launch("description of the experts");
  auto* launch = GroupedKernel<RowMajor, ColumnMajor, bfloat16_t>::launch;
  if (products.result == Result::kInputGradient) launch = GroupedKernel<RowMajor, RowMajor, bfloat16_t>::launch;
  if (products.result == Result::kWeightGradient) {
    launch = weights.type == DType::kFp32 ? GroupedKernel<ColumnMajor, RowMajor, float>::launch
                                          : GroupedKernel<ColumnMajor, RowMajor, bfloat16_t>::launch;
  }
  launch(scratch, experts, products.accumulate, multiprocessors_, stream_);
  return true;
}

#else  // There is no CUTLASS, or CUDA is older than 12.3.

GroupedProducts::GroupedProducts(cudaStream_t stream) : stream_(stream) {}

bool GroupedProducts::multiply(const ExpertProducts& /*products*/) { return false; }

#endif

}  // namespace spillway

#include "runtime/cuda/cublas_products.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <bit>

#include "runtime/base/error.h"
#include "runtime/base/units.h"
#include "runtime/kernels/fp8_matrix.h"

namespace spillway {
namespace {

constexpr size_t kWorkspaceBytes = 32 * kMiB;
constexpr int kCandidates = 8;
constexpr size_t kRounds = 4;  // The first loads each kernel, and is not counted.
constexpr double kLeastMeasuredFlops = 2e10;

// Loading a candidate can stall a step for longer than a rare shape would ever win back. So trials begin once a shape
// has occurred so often, and with this share of the work.
constexpr int kLeastCalls = 4;
constexpr double kLeastShare = 0.01;

void require(cublasStatus_t status, std::string_view action) {
  if (status != CUBLAS_STATUS_SUCCESS) fail("cuBLASLt failed in {}: {}", action, cublasLtGetStatusString(status));
}

cudaDataType_t data_type(DType type) {
  if (type == DType::kBf16) return CUDA_R_16BF;
  return type == DType::kFp16 ? CUDA_R_16F : CUDA_R_32F;
}

cudaDataType_t data_type(Fp8Format format) { return format == Fp8Format::kE4m3 ? CUDA_R_8F_E4M3 : CUDA_R_8F_E5M2; }

bool has_happened(cudaEvent_t event) {
  const cudaError_t status = cudaEventQuery(event);
  if (status == cudaErrorNotReady) cudaGetLastError();  // Or the next launch would report it.
  return status == cudaSuccess;
}

double flops_of(const Product& product) {
  return 2.0 * static_cast<double>(product.batch * product.out.rows * product.out.cols) *
         static_cast<double>(product.depth());
}

// The largest power of two up to 16 that divides every address at which a row starts.
uint32_t alignment_of(const Product& product) {
  uint64_t bits = 16;
  const auto include = [&](const Matrix& matrix, int64_t step) {
    if (matrix) bits |= reinterpret_cast<uint64_t>(matrix.data) | (matrix.stride | step) * size_of(matrix.type);
  };
  include(product.a, product.a_step);
  include(product.b, product.b_step);
  include(product.out, product.out_step);
  include(product.addend, 0);
  include(product.bias, 0);
  return 1U << std::countr_zero(bits);
}

// cuBLAS is column-major, so it sees each matrix transposed.
void describe(cublasLtMatrixLayoutOpaque_t& layout, const Matrix& matrix, int64_t batch, int64_t step) {
  require(cublasLtMatrixLayoutInit(&layout, data_type(matrix.type), matrix.cols, matrix.rows, matrix.stride),
          "a layout");
  if (batch == 1) return;
  const auto count = static_cast<int32_t>(batch);
  require(cublasLtMatrixLayoutSetAttribute(&layout, CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, &count, sizeof count),
          "a batch");
  require(cublasLtMatrixLayoutSetAttribute(&layout, CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET, &step, sizeof step),
          "a batch");
}

// A choice holds for one kind of GPU and one version of the library.
std::filesystem::path cache_file(const std::filesystem::path& folder) {
  if (folder.empty()) return {};
  cudaDeviceProp properties{};
  check(cudaGetDeviceProperties(&properties, 0), "cudaGetDeviceProperties");
  std::string name = fmt::format("{} {}", properties.name, cublasLtGetVersion());
  std::ranges::replace_if(
      name, [](unsigned char letter) { return std::isalnum(letter) == 0; }, '-');
  return folder / "products" / (name + ".json");
}

std::string text_of(const cublasLtMatmulAlgo_t& algorithm) {
  return fmt::format("{:x}", fmt::join(algorithm.data, " "));
}

}  // namespace

// out^T = op(b)^T * op(a)^T, so b is the library's first operand.
struct CublasProducts::Descriptors {
  explicit Descriptors(const Product& product) {
    require(cublasLtMatmulDescInit(&operation, CUBLAS_COMPUTE_32F, CUDA_R_32F), "a product's description");
    set(CUBLASLT_MATMUL_DESC_TRANSA, product.transpose_b ? CUBLAS_OP_T : CUBLAS_OP_N);
    set(CUBLASLT_MATMUL_DESC_TRANSB, product.transpose_a ? CUBLAS_OP_T : CUBLAS_OP_N);
    if (product.bias) {
      set(CUBLASLT_MATMUL_DESC_EPILOGUE, CUBLASLT_EPILOGUE_BIAS);
      set(CUBLASLT_MATMUL_DESC_BIAS_POINTER, reinterpret_cast<uintptr_t>(product.bias.data));
    }
    describe(first, product.b, product.batch, product.b_step);
    describe(second, product.a, product.batch, product.a_step);
    describe(addend, product.addend ? product.addend : product.out, product.batch, product.out_step);
    describe(out, product.out, product.batch, product.out_step);
  }

  // `shape` is the same product with matrices that only say where the codes lie.
  Descriptors(const Product& shape, const Fp8Product& product) : Descriptors(shape) {
    for (const auto& [layout, side] : {std::pair(&first, &product.b), {&second, &product.a}}) {
      require(cublasLtMatrixLayoutInit(layout, data_type(side->format), side->cols, side->rows, side->stride),
              "a layout");
    }
    set(CUBLASLT_MATMUL_DESC_A_SCALE_POINTER, reinterpret_cast<uintptr_t>(product.b.scale));
    set(CUBLASLT_MATMUL_DESC_B_SCALE_POINTER, reinterpret_cast<uintptr_t>(product.a.scale));
    set(CUBLASLT_MATMUL_DESC_FAST_ACCUM, static_cast<int8_t>(product.long_sums ? 0 : 1));
    fp8_kind =
        1 + static_cast<int>(product.a.format) + 2 * static_cast<int>(product.b.format) + (product.long_sums ? 4 : 0);
  }

  template <class T>
  void set(cublasLtMatmulDescAttributes_t attribute, T value) {
    require(cublasLtMatmulDescSetAttribute(&operation, attribute, &value, sizeof value), "a product's attribute");
  }

  // The library takes these without const.
  mutable cublasLtMatmulDescOpaque_t operation{};
  mutable cublasLtMatrixLayoutOpaque_t first{}, second{}, addend{}, out{};
  int fp8_kind = 0;  // Tells apart the products in fp8 that take different kernels.
};

CublasProducts::CublasProducts(cudaStream_t stream, bool measure, const std::filesystem::path& cache_folder)
    : stream_(stream), measure_(measure), cache_(cache_file(cache_folder)) {
  cublasLtHandle_t handle = nullptr;
  require(cublasLtCreate(&handle), "cublasLtCreate");
  handle_.reset(handle);
  void* workspace = nullptr;
  check(cudaMalloc(&workspace, kWorkspaceBytes), "allocating cuBLASLt's workspace");
  workspace_.reset(workspace);
}

std::vector<cublasLtMatmulAlgo_t> CublasProducts::candidates(const Product& product, const Descriptors& descriptors,
                                                             int most) const {
  cublasLtMatmulPreferenceOpaque_t preference{};
  require(cublasLtMatmulPreferenceInit(&preference), "a preference");
  const auto prefer = [&](cublasLtMatmulPreferenceAttributes_t attribute, auto value) {
    require(cublasLtMatmulPreferenceSetAttribute(&preference, attribute, &value, sizeof value), "a preference");
  };
  prefer(CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, uint64_t{kWorkspaceBytes});
  prefer(CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, uint32_t{CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE});
  for (const auto attribute :
       {CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES,
        CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES}) {
    prefer(attribute, alignment_of(product));
  }
  std::array<cublasLtMatmulHeuristicResult_t, kCandidates> results{};
  int count = 0;
  const cublasStatus_t status =
      cublasLtMatmulAlgoGetHeuristic(handle_.get(), &descriptors.operation, &descriptors.first, &descriptors.second,
                                     &descriptors.addend, &descriptors.out, &preference, most, results.data(), &count);
  if (status != CUBLAS_STATUS_SUCCESS || count == 0) {
    fail("cuBLASLt has no kernel for a {} product of {} x {} x {}",
         descriptors.fp8_kind != 0 ? "fp8" : name_of(product.a.type), product.out.rows, product.out.cols,
         product.depth());
  }
  std::vector<cublasLtMatmulAlgo_t> algorithms(count);
  for (int i = 0; i < count; ++i) algorithms[i] = results[i].algo;
  return algorithms;
}

CublasProducts::Choice& CublasProducts::choice_for(const Product& product, const Descriptors& descriptors,
                                                   bool measured) {
  // Packed micro-batches differ by a few tokens, and share a measurement.
  const int64_t grain = measured ? 512 : 1;
  const Key key = {ceil_div(product.out.rows, grain),
                   product.out.cols,
                   ceil_div(product.depth(), grain),
                   product.batch,
                   product.a.stride,
                   product.b.stride,
                   product.out.stride,
                   alignment_of(product),
                   static_cast<int64_t>(product.a.type) + 4 * descriptors.fp8_kind,
                   static_cast<int64_t>(product.out.type),
                   (product.transpose_a ? 1 : 0) + (product.transpose_b ? 2 : 0),
                   (product.addend ? 1 : 0) + (product.bias ? 2 : 0)};
  constexpr size_t kMostSuggested = 16384;  // Rows of every length would otherwise grow this without end.
  if (suggested_.size() > kMostSuggested) suggested_.clear();
  Choice& choice = (measured ? measured_ : suggested_)[key];
  if (!choice.candidates.empty()) return choice;
  choice.candidates = candidates(product, descriptors, measured ? kCandidates : 1);
  if (!measured) return choice;
  // The file only picks among the library's own candidates, so nothing in it can make a product wrong.
  choice.name = fmt::format("{}", fmt::join(key, " "));
  const auto known = std::ranges::find(choice.candidates, cache_.find(choice.name), text_of);
  if (known != choice.candidates.end()) choice.candidates = {*known};
  return choice;
}

cublasStatus_t CublasProducts::run(const Product& product, const Descriptors& descriptors,
                                   const cublasLtMatmulAlgo_t& algorithm) {
  const float beta = product.addend ? 1 : 0;
  return cublasLtMatmul(handle_.get(), &descriptors.operation, &product.scale, product.b.data, &descriptors.first,
                        product.a.data, &descriptors.second, &beta,
                        product.addend ? product.addend.data : product.out.data, &descriptors.addend, product.out.data,
                        &descriptors.out, &algorithm, workspace_.get(), kWorkspaceBytes, stream_);
}

// Keeps the candidate with the best median.
void CublasProducts::settle(Choice& choice) {
  const size_t count = choice.candidates.size();
  std::vector<double> medians;
  for (size_t candidate = 0; candidate < count; ++candidate) {
    std::vector<double> times;
    for (size_t round = 1; round < kRounds; ++round) {
      const Trial& trial = choice.trials[round * count + candidate];
      float milliseconds = 0;
      check(cudaEventElapsedTime(&milliseconds, trial.start.get(), trial.end.get()), "timing a product");
      times.push_back(milliseconds / trial.flops);
    }
    std::ranges::sort(times);
    medians.push_back(times[times.size() / 2]);
  }
  choice.candidates = {choice.candidates[std::ranges::min_element(medians) - medians.begin()]};
  choice.trials.clear();
  cache_.add(choice.name, text_of(choice.candidates[0]));
}

void CublasProducts::multiply(const Product& product) { multiply(product, Descriptors(product)); }

void CublasProducts::multiply_fp8(const Fp8Product& product) {
  const auto place = [](const Fp8Matrix& side) {
    return Matrix{reinterpret_cast<std::byte*>(side.codes), DType::kBf16, side.rows, side.cols, side.stride};
  };
  const Product shape{.a = place(product.a),
                      .b = place(product.b),
                      .out = product.out,
                      .transpose_b = true,
                      .addend = product.addend,
                      .bias = product.bias};
  multiply(shape, Descriptors(shape, product));
}

void CublasProducts::multiply(const Product& product, const Descriptors& descriptors) {
  if (measure_ && product.batch == 1 && flops_of(product) >= kLeastMeasuredFlops) {
    Choice& choice = choice_for(product, descriptors, true);
    const size_t count = choice.candidates.size();
    Trial* trial = nullptr;
    size_t candidate = 0;
    measurable_flops_ += flops_of(product);
    choice.flops += flops_of(product);
    const bool repays = ++choice.calls >= kLeastCalls && choice.flops >= kLeastShare * measurable_flops_;
    const bool tries = count > 1 && (repays || !choice.trials.empty());
    if (tries && choice.trials.size() < kRounds * count) {
      candidate = choice.trials.size() % count;
      trial = &choice.trials.emplace_back(Trial{create_event(0), create_event(0), flops_of(product)});
      check(cudaEventRecord(trial->start.get(), stream_), "timing a product");
    } else if (tries && has_happened(choice.trials.back().end.get())) {
      settle(choice);
    }
    const cublasStatus_t status = run(product, descriptors, choice.candidates[candidate]);
    if (trial != nullptr) check(cudaEventRecord(trial->end.get(), stream_), "timing a product");
    if (status == CUBLAS_STATUS_SUCCESS) return;
    // A kernel that was chosen for a neighbouring shape may refuse this one.
    if (trial != nullptr) trial->flops = 1;
  }
  require(run(product, descriptors, choice_for(product, descriptors, false).candidates[0]), "a product");
}

std::unique_ptr<ProductKernels> ProductKernels::on_cuda(const KernelContext& context) {
  return std::make_unique<CublasProducts>(static_cast<cudaStream_t>(context.cuda_stream), !context.deterministic,
                                          context.cache_folder);
}

}  // namespace spillway

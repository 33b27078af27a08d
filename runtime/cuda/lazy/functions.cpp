// Nothing links NVIDIA's libraries. Each of their functions that is used is defined here instead, and passes its call
// on. If the linker misses one, add its line; the compiler checks the count of parameters against NVIDIA's header.

#include <cublasLt.h>
#include <cudnn.h>
#include <nccl.h>

#include <tuple>

#include "runtime/cuda/lazy/libraries.h"

namespace {

template <class Function>
struct Signature;

template <class Returned, class... Taken>
struct Signature<Returned(Taken...)> {
  using Result = Returned;
  template <size_t kIndex>
  using Parameter = std::tuple_element_t<kIndex, std::tuple<Taken...>>;
};

}  // namespace

#define EACH_0(item, f)
#define EACH_1(item, f) item(f, 0)
#define EACH_2(item, f) EACH_1(item, f), item(f, 1)
#define EACH_3(item, f) EACH_2(item, f), item(f, 2)
#define EACH_4(item, f) EACH_3(item, f), item(f, 3)
#define EACH_5(item, f) EACH_4(item, f), item(f, 4)
#define EACH_6(item, f) EACH_5(item, f), item(f, 5)
#define EACH_7(item, f) EACH_6(item, f), item(f, 6)
#define EACH_10(item, f) EACH_7(item, f), item(f, 7), item(f, 8), item(f, 9)
#define EACH_16(item, f) EACH_10(item, f), item(f, 10), item(f, 11), item(f, 12), item(f, 13), item(f, 14), item(f, 15)
#define PARAMETER(f, index) Signature<decltype(f)>::Parameter<index> argument##index
#define ARGUMENT(f, index) argument##index

// Hidden, so that in a process with another user of these libraries neither gets the other's.
#define FORWARD(library, f, count)                                                  \
  extern "C" Signature<decltype(f)>::Result f(EACH_##count(PARAMETER, f)) {         \
    static auto* const kFunction = spillway::lazy::library().find<decltype(f)>(#f); \
    return kFunction(EACH_##count(ARGUMENT, f));                                    \
  }                                                                                 \
  asm(".hidden " #f)

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)
FORWARD(cublas_lt, cublasLtCreate, 1);
FORWARD(cublas_lt, cublasLtDestroy, 1);
FORWARD(cublas_lt, cublasLtGetStatusString, 1);
FORWARD(cublas_lt, cublasLtGetVersion, 0);
FORWARD(cublas_lt, cublasLtMatmul, 16);
FORWARD(cublas_lt, cublasLtMatmulAlgoGetHeuristic, 10);
FORWARD(cublas_lt, cublasLtMatmulDescInit_internal, 4);
FORWARD(cublas_lt, cublasLtMatmulDescSetAttribute, 4);
FORWARD(cublas_lt, cublasLtMatmulPreferenceInit_internal, 2);
FORWARD(cublas_lt, cublasLtMatmulPreferenceSetAttribute, 4);
FORWARD(cublas_lt, cublasLtMatrixLayoutInit_internal, 6);
FORWARD(cublas_lt, cublasLtMatrixLayoutSetAttribute, 4);

FORWARD(cudnn, cudnnBackendCreateDescriptor, 2);
FORWARD(cudnn, cudnnBackendDestroyDescriptor, 1);
FORWARD(cudnn, cudnnBackendExecute, 3);
FORWARD(cudnn, cudnnBackendFinalize, 1);
FORWARD(cudnn, cudnnBackendGetAttribute, 6);
FORWARD(cudnn, cudnnBackendSetAttribute, 5);
FORWARD(cudnn, cudnnCreate, 1);
FORWARD(cudnn, cudnnDestroy, 1);
FORWARD(cudnn, cudnnGetCudartVersion, 0);
FORWARD(cudnn, cudnnGetErrorString, 1);
FORWARD(cudnn, cudnnGetLastErrorString, 2);
FORWARD(cudnn, cudnnGetStream, 2);
FORWARD(cudnn, cudnnGetVersion, 0);
FORWARD(cudnn, cudnnSetStream, 2);

FORWARD(nccl, ncclAllGather, 6);
FORWARD(nccl, ncclAllReduce, 7);
FORWARD(nccl, ncclCommAbort, 1);
FORWARD(nccl, ncclCommDestroy, 1);
FORWARD(nccl, ncclCommGetAsyncError, 2);
FORWARD(nccl, ncclCommInitRank, 4);
FORWARD(nccl, ncclGetErrorString, 1);
FORWARD(nccl, ncclGetLastError, 1);
FORWARD(nccl, ncclGetUniqueId, 1);
FORWARD(nccl, ncclGetVersion, 1);
FORWARD(nccl, ncclGroupEnd, 0);
FORWARD(nccl, ncclGroupStart, 0);
FORWARD(nccl, ncclRecv, 6);
FORWARD(nccl, ncclReduceScatter, 7);
FORWARD(nccl, ncclSend, 6);
// NOLINTEND(readability-inconsistent-declaration-parameter-name)

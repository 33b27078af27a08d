#include <algorithm>
#include <cfloat>

#include "runtime/cuda/on_stream.h"
#include "runtime/cuda/vectors.cuh"
#include "runtime/kernels/routing.h"

// A warp serves a token: threadIdx.x is the lane and threadIdx.y the warp.

namespace spillway {
namespace {

constexpr int kLanes = 32;
constexpr int kWarps = 8;
static_assert(kMostExpertsAToken <= kLanes, "a lane holds one of a token's slots");

template <class T>
struct Softmax {
  __device__ Softmax(const Matrix& all, int64_t token) : logits(all.row<T>(token)) {
    for (int i = threadIdx.x; i < all.cols; i += kLanes) largest = fmaxf(largest, widen(logits[i]));
    largest = largest_in_row(largest);
    for (int i = threadIdx.x; i < all.cols; i += kLanes) sum += expf(widen(logits[i]) - largest);
    sum = sum_row(sum);
  }

  __device__ float operator[](int expert) const { return expf(widen(logits[expert]) - largest) / sum; }

  const T* logits;
  float largest = -FLT_MAX;
  float sum = 0;
};

// A lane keeps the ranks of its experts, of which there are at most kEach.
template <class T, int kEach>
__global__ void route_kernel(Routing routing) {
  const int64_t token = int64_t{blockIdx.x} * kWarps + threadIdx.y;
  if (token >= routing.logits.rows) return;
  const Softmax<T> softmax(routing.logits, token);
  const int lane = threadIdx.x;
  uint64_t ranks[kEach];
#pragma unroll
  for (int i = 0; i < kEach; ++i) {
    const int expert = i * kLanes + lane;
    ranks[i] = expert < routing.logits.cols ? expert_rank(widen(softmax.logits[expert]), expert) : 0;
  }
  uint64_t last = UINT64_MAX;
  int mine = 0;
  for (int choice = 0; choice < routing.top_k; ++choice) {
    uint64_t best = 0;
#pragma unroll
    for (const uint64_t rank : ranks) best = rank < last && rank > best ? rank : best;
    const uint32_t high = __reduce_max_sync(~0U, static_cast<uint32_t>(best >> 32));
    last = uint64_t{high} << 32 | __reduce_max_sync(~0U, best >> 32 == high ? static_cast<uint32_t>(best) : 0);
    if (choice == lane) mine = expert_of_rank(last);
  }
  const float weight = lane < routing.top_k ? softmax[mine] : 0;
  const float sum = sum_row(weight);
  if (lane >= routing.top_k) return;
  routing.experts[token * routing.top_k + lane] = mine;
  routing.weights[token * routing.top_k + lane] = routing.normalise ? weight / sum : weight;
}

// A block an expert, and each of its kLanes warps a stretch of the slots: first it counts, then it hands out places.
__global__ void __launch_bounds__(kLanes* kLanes)
    sort_slots_kernel(const int32_t* __restrict__ experts, int slots, int32_t* __restrict__ places,
                      int32_t* __restrict__ sources, int32_t* counts) {
  __shared__ int lower_of_warp[kLanes];
  __shared__ int equal_of_warp[kLanes];
  const auto add = [](int a, int b) { return a + b; };
  const int expert = blockIdx.x;
  const int lane = threadIdx.x;
  const int warp = threadIdx.y;
  const int stretch = ceil_div(slots, kLanes * kLanes) * kLanes;
  const int begin = warp * stretch;
  const int end = min(begin + stretch, slots);
  int lower = 0;
  int equal = 0;
  // Many loads are under way at once, since their delay is all that this kernel waits for.
  constexpr int kAtOnce = 16;
  const auto for_each_slot = [&](const auto& body) {
    for (int first = begin + lane; first - lane < end; first += kAtOnce * kLanes) {
      int chosen[kAtOnce];
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i)
        chosen[i] = first + i * kLanes < end ? experts[first + i * kLanes] : kMostExperts;
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) body(first + i * kLanes, chosen[i]);
    }
  };
  for_each_slot([&](int /*slot*/, int chosen) {
    lower += chosen < expert;
    equal += chosen == expert;
  });
  lower = join_row(lower, add);
  equal = join_row(equal, add);
  if (lane == 0) {
    lower_of_warp[warp] = lower;
    equal_of_warp[warp] = equal;
  }
  __syncthreads();
  int next = join_row(lower_of_warp[lane] + (lane < warp ? equal_of_warp[lane] : 0), add);
  const int count = join_row(equal_of_warp[lane], add);
  if (warp == 0 && lane == 0) counts[expert] = count;
  for_each_slot([&](int slot, int chosen) {
    const unsigned all_mine = __ballot_sync(~0U, chosen == expert);
    if (chosen == expert) {
      const int place = next + __popc(all_mine & ((1U << lane) - 1));
      places[slot] = place;
      sources[place] = slot;
    }
    next += __popc(all_mine);
  });
}

__global__ void copy_counts_kernel(const int32_t* from, int32_t* to) { to[threadIdx.x] = from[threadIdx.x]; }

struct RouteGradients {
  const float* of_weights = nullptr;
  float balance_scale = 0;
  Matrix of_logits;
};

// Writes the losses, or without them the gradients. gridDim.y blocks share a row, and each counts all its slots; sums
// of integers are the same in any order.
template <class T>
__global__ void balance_kernel(Routing routing, const int32_t* starts, float* losses, RouteGradients gradients) {
  __shared__ int counts[kMostExperts];
  const int experts = static_cast<int>(routing.logits.cols);
  const int64_t first = starts[blockIdx.x];
  const int64_t end = starts[blockIdx.x + 1];
  if (first + blockIdx.y * kWarps >= end) return;
  const int lane = threadIdx.x;
  const int thread = threadIdx.y * kLanes + lane;
  for (int i = thread; i < experts; i += kWarps * kLanes) counts[i] = 0;
  __syncthreads();
#pragma unroll 8
  for (int64_t slot = first * routing.top_k + thread; slot < end * routing.top_k; slot += kWarps * kLanes) {
    atomicAdd(&counts[routing.experts[slot]], 1);
  }
  __syncthreads();
  const float load_a_slot = static_cast<float>(experts) / static_cast<float>(end - first);

  for (int64_t token = first + blockIdx.y * kWarps + threadIdx.y; token < end; token += gridDim.y * kWarps) {
    const Softmax<T> softmax(routing.logits, token);
    float loss = 0;
    for (int i = lane; i < experts; i += kLanes) loss += softmax[i] * (static_cast<float>(counts[i]) * load_a_slot);
    loss = sum_row(loss);
    if (losses != nullptr) {
      if (lane == 0) losses[token] = loss;
      continue;
    }
    const int64_t slots = token * routing.top_k;
    const bool has_slot = lane < routing.top_k;
    const float weight = has_slot ? routing.weights[slots + lane] : 0;
    const float of_weight = has_slot ? gradients.of_weights[slots + lane] : 0;
    const int chosen = has_slot ? routing.experts[slots + lane] : 0;
    const float mean = sum_row(weight * of_weight);
    const auto of_all = [&](int i) {
      const float load = static_cast<float>(counts[i]) * load_a_slot;
      return softmax[i] * (gradients.balance_scale * (load - loss) - (routing.normalise ? 0 : mean));
    };
    T* out = gradients.of_logits.row<T>(token);
    for (int i = lane; i < experts; i += kLanes) out[i] = narrow<T>(of_all(i));
    __syncwarp();
    if (has_slot) out[chosen] = narrow<T>(of_all(chosen) + weight * (of_weight - (routing.normalise ? mean : 0)));
  }
}

void launch_balance(const Routing& routing, const RowStarts& rows, float* losses, const RouteGradients& gradients,
                    cudaStream_t stream) {
  constexpr int64_t kTokensABlock = 32;
  constexpr int64_t kMostBlocksARow = 64;
  const dim3 blocks(rows.rows, std::min(ceil_div(rows.longest, kTokensABlock), kMostBlocksARow));
  with_type(routing.logits.type, [&]<class T>(T) {
    balance_kernel<T><<<blocks, dim3(kLanes, kWarps), 0, stream>>>(routing, rows.starts, losses, gradients);
  });
  check_launch("router balance");
}

class CudaRoutingKernels final : public OnStream<RoutingKernels> {
 public:
  explicit CudaRoutingKernels(const KernelContext& context) : OnStream(context) {
    void* counts = nullptr;
    check(cudaHostAlloc(&counts, kMostExperts * sizeof(int32_t), cudaHostAllocMapped), "pinning the experts' counts");
    counts_.reset(static_cast<int32_t*>(counts));
  }

  void route(const Routing& routing) override {
    with_type(routing.logits.type, [&]<class T>(T) {
      auto* kernel = route_kernel<T, kMostExperts / kLanes>;
      if (routing.logits.cols <= 8 * kLanes) kernel = route_kernel<T, 8>;
      if (routing.logits.cols <= 4 * kLanes) kernel = route_kernel<T, 4>;
      kernel<<<ceil_div<int64_t>(routing.logits.rows, kWarps), dim3(kLanes, kWarps), 0, stream_>>>(routing);
    });
    check_launch("route");
  }

  void sort_slots(const int32_t* experts, int64_t slots, int32_t* places, int32_t* sources,
                  std::span<int32_t> counts) override {
    sort_slots_kernel<<<counts.size(), dim3(kLanes, kLanes), 0, stream_>>>(experts, static_cast<int>(slots), places,
                                                                           sources, counts.data());
    check_launch("sort of slots");
  }

  void balance_losses(const Routing& routing, const RowStarts& rows, float* losses) override {
    launch_balance(routing, rows, losses, {}, stream_);
  }

  void route_backward(const Routing& routing, const RowStarts& rows, const float* weight_gradients, float balance_scale,
                      Matrix logits_gradient) override {
    launch_balance(routing, rows, nullptr, {weight_gradients, balance_scale, logits_gradient}, stream_);
  }

  // A kernel writes to the host, since a copy would queue behind the large ones of other streams.
  std::span<const int32_t> read_counts(std::span<const int32_t> counts) override {
    copy_counts_kernel<<<1, counts.size(), 0, stream_>>>(counts.data(), counts_.get());
    check_launch("copy of counts");
    check(cudaStreamSynchronize(stream_), "reading the experts' counts");
    return {counts_.get(), counts.size()};
  }

  // CUDA takes its own copy of pageable memory before it returns.
  void write_counts(std::span<const int32_t> counts, int32_t* out) override {
    check(cudaMemcpyAsync(out, counts.data(), counts.size_bytes(), cudaMemcpyHostToDevice, stream_),
          "writing the experts' counts");
  }

 private:
  Owned<int32_t*, cudaFreeHost> counts_;  // Pinned, and mapped for kernels to write.
};

}  // namespace

std::unique_ptr<RoutingKernels> RoutingKernels::on_cuda(const KernelContext& context) {
  return std::make_unique<CudaRoutingKernels>(context);
}

}  // namespace spillway

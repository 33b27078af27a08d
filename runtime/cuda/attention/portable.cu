#include "runtime/cuda/attention/launch.cuh"
#include "runtime/cuda/on_stream.h"

namespace spillway {
namespace {

using namespace attention;

// The fastest of those tried on an H100. Up to heads of 128, two blocks also fit into an A100's shared memory.
template <class T, int kWidth>
struct Tilings;

template <class T>
struct Tilings<T, 64> {
  using Forward = Tiling<T, 64, 4, 2, 64>;
  using Queries = Tiling<T, 64, 4, 2, 32, 3>;
  using Keys = Tiling<T, 64, 4, 1, 64, 3>;
};

template <class T>
struct Tilings<T, 128> {
  using Forward = Tiling<T, 128, 4, 2, 32>;
  using Queries = Tiling<T, 128, 4, 1, 32, 3>;
  using Keys = Tiling<T, 128, 4, 1, 32>;
};

template <class T>
struct Tilings<T, 256> {
  using Forward = Tiling<T, 256, 4, 1, 32>;
  using Queries = Tiling<T, 256, 4, 1, 16>;
  using Keys = Tiling<T, 256, 4, 1, 16, 2, 2>;
};

template <class T>
struct Tilings<T, 512> {
  using Forward = Tiling<T, 512, 8, 1, 16, 1, 2>;
  using Queries = Tiling<T, 512, 8, 1, 16, 1, 4>;
  using Keys = Tiling<T, 512, 8, 1, 16, 1, 4>;
};

template <class Body>
void with_tilings(const AttentionPiece& piece, const Body& body) {
  const auto of_type = [&]<class T>(T) {
    if (piece.shape.head_size <= 64) return body(Tilings<T, 64>{});
    if (piece.shape.head_size <= 128) return body(Tilings<T, 128>{});
    if (piece.shape.head_size <= 256) return body(Tilings<T, 256>{});
    body(Tilings<T, PortableAttention::kWidestHead>{});
  };
  piece.qkv.type == DType::kBf16 ? of_type(Bf16{}) : of_type(Fp16{});
}

static_assert(sizeof(QuerySummary) == PortableAttention::kBackwardBytesAQuery);

class PortableKernels final : public OnStream<PortableAttention> {
 public:
  using OnStream::OnStream;

  void forward(const AttentionPiece& piece) override {
    with_tilings(piece, [&]<class Of>(Of) { launch_forward<typename Of::Forward>(Problem(piece), stream_); });
  }

  void backward(const AttentionPiece& piece) override {
    const Problem problem(piece);
    with_tilings(piece, [&]<class Of>(Of) {
      launch_query_gradient<typename Of::Queries>(problem, stream_);
      launch_key_gradient<typename Of::Keys>(problem, stream_);
    });
  }
};

}  // namespace

std::unique_ptr<PortableAttention> PortableAttention::on_cuda(const KernelContext& context) {
  return std::make_unique<PortableKernels>(context);
}

}  // namespace spillway

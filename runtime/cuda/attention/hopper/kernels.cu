#include "runtime/cuda/attention/hopper/launch.cuh"
#include "runtime/cuda/on_stream.h"

namespace spillway {
namespace {

using attention::Problem;
using attention::hopper::GroupTiling;

// The fastest of those tried on an H100.
template <class T, int kWidth>
struct Tilings {
  static constexpr int kGroups = kWidth == 64 ? 3 : 2;  // Narrow heads spend more of their time on the softmax.
  static constexpr int kPassing = kWidth == 512 ? 32 : 64;
  using Forward = GroupTiling<T, kWidth, kGroups, kWidth == 128 ? 128 : kPassing>;
  using Queries = GroupTiling<T, kWidth, kGroups, kPassing>;
  using Keys = GroupTiling<T, kWidth, 2, kPassing>;
};

template <class Body>
void with_tilings(const AttentionPiece& piece, const Body& body) {
  const auto of_type = [&]<class T>(T) {
    if (piece.shape.head_size == 64) return body(Tilings<T, 64>{});
    if (piece.shape.head_size == 128) return body(Tilings<T, 128>{});
    if (piece.shape.head_size == 256) return body(Tilings<T, 256>{});
    body(Tilings<T, 512>{});
  };
  piece.qkv.type == DType::kBf16 ? of_type(Bf16{}) : of_type(Fp16{});
}

class HopperKernels final : public OnStream<HopperAttention> {
 public:
  using OnStream::OnStream;

  void forward(const AttentionPiece& piece) override {
    with_tilings(piece, [&]<class Of>(Of) { launcher_.forward<typename Of::Forward>(Problem(piece)); });
  }

  void backward(const AttentionPiece& piece) override {
    const Problem problem(piece);
    with_tilings(piece, [&]<class Of>(Of) {
      launcher_.query_gradient<typename Of::Queries>(problem);
      launcher_.key_gradient<typename Of::Keys>(problem);
    });
  }

 private:
  attention::hopper::Launcher launcher_{stream_};
};

}  // namespace

std::unique_ptr<HopperAttention> HopperAttention::on_cuda(const KernelContext& context) {
  return std::make_unique<HopperKernels>(context);
}

}  // namespace spillway

#include <initializer_list>

#include "runtime/cuda/delta/convolution.cuh"
#include "runtime/cuda/delta/gated_norm.cuh"
#include "runtime/cuda/delta/gates.cuh"
#include "runtime/cuda/delta/scan.cuh"
#include "runtime/cuda/on_stream.h"
#include "runtime/kernels/workspace.h"

namespace spillway::delta {
namespace {

// Calls body(T{}) with the element type of the first matrix.
template <class Body>
void with_elements(std::initializer_list<Matrix> matrices, const Body& body) {
  for (const Matrix& matrix : matrices) {
    if (size_of(matrix.type) != 2 || reinterpret_cast<uintptr_t>(matrix.data) % 16 != 0 || matrix.stride % 8 != 0) {
      check(cudaErrorInvalidValue, "chunked DeltaNet on rows that are not aligned, or not of 16 bits");
    }
  }
  if (matrices.begin()->type == DType::kBf16) {
    body(Bf16{});
  } else {
    body(Fp16{});
  }
}

Room room_in(std::span<std::byte> bytes, const DeltaPiece& piece, bool backward) {
  Workspace workspace(bytes);
  const DeltaNet& shape = piece.shape;
  const auto for_chunks = [&](int each) {
    return workspace.take(DType::kBf16, int64_t{piece.cut.chunk_count} * shape.value_heads, each / 2).data;
  };
  const auto for_slots = [&] {
    return workspace.take(DType::kBf16, ceil_div<int64_t>(piece.qkv.rows, kDeltaChunk), shape.state_elements()).data;
  };
  std::byte* records = for_chunks(ChunkedDeltaKernels::kRecordBytes);
  if (!backward) return {shape.value_heads, records};
  return {shape.value_heads, records,     for_chunks(ChunkedDeltaKernels::kTermBytes),
          for_slots(),       for_slots(), workspace.take(piece.qkv.type, piece.qkv.rows, shape.value_width())};
}

// A warp for each head.
dim3 grid_of_heads(int64_t heads, int threads, int64_t times) {
  return {static_cast<unsigned>(ceil_div<int64_t>(heads, threads / 32)), static_cast<unsigned>(times)};
}

class CudaChunkedDeltaKernels final : public OnStream<ChunkedDeltaKernels> {
 public:
  using OnStream::OnStream;

  void convolve(const DeltaPiece& piece) override {
    with_elements({piece.qkv, piece.mixed}, [&]<class T>(T) {
      launch<kConvolutionThreads>("delta convolution", delta_convolution_kernel<T>,
                                  grid_of_heads(piece.qkv.cols / kHead, kConvolutionThreads, piece.cut.chunk_count), 0,
                                  stream_, piece);
    });
  }

  void apply_rule(const DeltaPiece& piece, std::span<std::byte> workspace) override {
    const Room room = room_in(workspace, piece, false);
    with_elements({piece.mixed, piece.out}, [&]<class T>(T) {
      make_records<T>(piece, room);
      scan<T, Scan::kOutputs>("delta scan", piece, room);
    });
  }

  void gated_norm(const GatedNorm& norm, Matrix out) override {
    const dim3 grid(ceil_div<int64_t>(out.rows * (out.cols / kHead), kHeadsABlock));
    with_elements({norm.x, norm.gate, norm.weight, out}, [&]<class T>(T) {
      launch<kNormThreads>("gated norm", gated_norm_kernel<T>, grid, 0, stream_, norm, out);
    });
  }

  void gated_norm_backward(const GatedNorm& norm, const GatedNormGradients& gradients) override {
    with_elements({norm.x, norm.gate, norm.weight, gradients.of_output, gradients.of_x, gradients.of_gate},
                  [&]<class T>(T) {
                    launch<kNormThreads>("gated norm backward", gated_norm_gradient_kernel<T>,
                                         dim3(gradients.partials.rows), kNormSharedBytes, stream_, norm, gradients);
                  });
  }

  void apply_rule_backward(const DeltaPiece& piece, std::span<std::byte> workspace) override {
    const Room room = room_in(workspace, piece, true);
    with_elements({piece.mixed, piece.out}, [&]<class T>(T) {
      make_records<T>(piece, room);
      scan<T, Scan::kStates>("delta scan of states", piece, room);
      scan<T, Scan::kGradients>("delta scan backward", piece, room);
      launch<kGradientThreads>("delta gradients", delta_gradients_kernel<T>,
                               dim3(piece.shape.key_heads, piece.cut.chunk_count), GradientMemory::kBytes, stream_,
                               piece, room);
      launch<kGateThreads>("delta gates", delta_gates_kernel<T>,
                           grid_of_heads(room.heads, kGateThreads, piece.partials.log_rates.rows), 0, stream_, piece,
                           room);
    });
  }

  void convolve_backward(const DeltaPiece& piece) override {
    with_elements({piece.qkv, piece.mixed, piece.qkv_gradient}, [&]<class T>(T) {
      launch<kConvolutionThreads>(
          "delta convolution backward", delta_convolution_gradient_kernel<T>,
          grid_of_heads(piece.qkv.cols / kHead, kConvolutionThreads, piece.partials.convolution.rows), 0, stream_,
          piece);
    });
  }

 private:
  template <class T>
  void make_records(const DeltaPiece& piece, const Room& room) {
    static_assert(record_shared_bytes(kLargestGroup) <= mma::kMostSharedBytes);
    launch<kRecordThreads>("delta records", delta_records_kernel<T>, dim3(piece.shape.key_heads, piece.cut.chunk_count),
                           record_shared_bytes(piece.shape.group()), stream_, piece, room);
  }

  template <class T, Scan kScan>
  void scan(const char* name, const DeltaPiece& piece, const Room& room) {
    launch<kScanThreads>(name, delta_scan_kernel<T, kScan>, dim3(room.heads, piece.cut.row_count), ScanMemory::kBytes,
                         stream_, piece, room);
  }
};

}  // namespace
}  // namespace spillway::delta

namespace spillway {

std::unique_ptr<ChunkedDeltaKernels> ChunkedDeltaKernels::on_cuda(const KernelContext& context) {
  return std::make_unique<delta::CudaChunkedDeltaKernels>(context);
}

}  // namespace spillway

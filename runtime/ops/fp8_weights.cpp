#include "runtime/ops/fp8_weights.h"

#include "runtime/ops/fp8_values.h"

namespace spillway::ops {

Fp8Weights::Fp8Weights(const StoredWeights& stored, bool transposes)
    : stored_(stored.for_casts()), transposes_(transposes) {}

int64_t Fp8Weights::room_for_codes(const Extent& extent) const {
  return fp8_bytes(stored_.cols(), transposed_width(stored_.longest_piece(extent)));
}

int64_t Fp8Weights::workspace_bytes(const Extent& extent) const {
  return room_for_codes(extent) + stored_.workspace_bytes(extent);
}

void Fp8Weights::add_casting(Cost& cost, const Extent& extent) const {
  stored_.add_decoding(cost, extent, 0);
  cost.bytes += static_cast<double>(stored_.read_bytes() + stored_.rows() * stored_.cols());
  cost.more_launches += 2 * static_cast<double>(ceil_div(stored_.rows(), stored_.longest_piece(extent)));
}

void Fp8Weights::for_each_piece(const Launch& launch, size_t first_argument,
                                const std::function<void(const Fp8Matrix&, int64_t)>& body) const {
  const Workspace rest(launch.workspace.subspan(room_for_codes(launch.batch.extent)));
  stored_.for_each_piece(launch, first_argument, rest, [&](const StoredWeights::Piece& stored) {
    const auto& [piece, first_row, first_code] = stored;
    Fp8Cast to{.site = {this, first_row}};
    if (transposes_) {
      to.transposed = fp8_in(launch.workspace.data(), Fp8Format::kE4m3, piece.cols, transposed_width(piece.rows));
    } else {
      to.straight = fp8_in(launch.workspace.data(), Fp8Format::kE4m3, piece.rows, piece.cols);
    }
    auto& kernels = launch.kernels.of<Fp8CastKernels>();
    first_code ? kernels.cast_decoded(piece, *first_code, to) : kernels.cast(piece, to);
    body(transposes_ ? to.transposed.columns(0, piece.rows) : to.straight, first_row);
  });
}

}  // namespace spillway::ops

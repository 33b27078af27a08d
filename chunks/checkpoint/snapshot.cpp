#include "chunks/checkpoint/snapshot.h"

#include <algorithm>

#include "runtime/base/units.h"
#include "runtime/host/parallel.h"

namespace spillway {
namespace {

constexpr int64_t kElementsARead = 4 * kMiB;
constexpr int64_t kElementsATask = 64 * kKiB;

int64_t room_for(const HeldPiece& held) { return round_up(held.bytes(), size_of(DType::kFp32)); }

void copy_piece(const RankState& state, size_t index, std::byte* to, std::vector<float>& values) {
  const DType type = state.pieces[index].type;
  const int64_t count = state.pieces[index].piece.count;
  if (type == DType::kFp32) return state.read(index, 0, std::span(reinterpret_cast<float*>(to), count));
  for (int64_t first = 0; first < count; first += kElementsARead) {
    const int64_t some = std::min(kElementsARead, count - first);
    if (std::ssize(values) < some) values.resize(some);
    state.read(index, first, std::span(values).first(some));
    parallel_blocks(some, kElementsATask, [&](int64_t begin, int64_t end) {
      convert(&values[begin], DType::kFp32, to + (first + begin) * size_of(type), type, end - begin);
    });
  }
}

}  // namespace

int64_t snapshot_bytes(const RankState& state) {
  int64_t bytes = 0;
  for (size_t index = 0; index + state.constant_pieces < state.pieces.size(); ++index)
    bytes += room_for(state.pieces[index]);
  return bytes;
}

RankState take_snapshot(const RankState& state, std::shared_ptr<HostPages> memory) {
  if (memory->bytes() < snapshot_bytes(state)) {
    fail("a snapshot needs {} bytes, and was given {}", snapshot_bytes(state), memory->bytes());
  }
  std::vector<std::pair<const std::byte*, DType>> copies;
  std::vector<float> values;
  std::byte* unused = memory->data();
  for (size_t index = 0; index + state.constant_pieces < state.pieces.size(); ++index) {
    copy_piece(state, index, unused, values);
    copies.emplace_back(unused, state.pieces[index].type);
    unused += room_for(state.pieces[index]);
  }
  return {state.tensors, state.pieces,
          [memory = std::move(memory), copies, constant = state.constant_pieces > 0 ? state.read : nullptr](
              size_t piece, int64_t first, std::span<float> out) {
            if (piece >= copies.size()) return constant(piece, first, out);
            const auto [data, type] = copies[piece];
            convert(data + first * size_of(type), type, out.data(), DType::kFp32, std::ssize(out));
          }};
}

}  // namespace spillway

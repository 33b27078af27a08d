#include "models/hf/transposed_reader.h"

#include <algorithm>
#include <utility>

#include "runtime/base/transpose.h"

namespace spillway {

std::shared_ptr<const std::vector<std::byte>> TransposedReader::bytes_of(const ShardTensor& tensor, int64_t start,
                                                                         int64_t width) const {
  const std::lock_guard lock(mutex_);
  for (const Held& held : held_) {
    if (held.tensor == tensor.stored && held.start == start) return held.bytes;
  }
  held_[1] = std::exchange(held_[0], {});
  const Shape& shape = tensor.stored->shape;
  auto bytes = std::make_shared<std::vector<std::byte>>(shape[shape.size() - 2] * shape.back() * width);
  tensor.file->read_bytes(*tensor.stored, start * width, *bytes);
  held_[0] = {tensor.stored, start, bytes};
  return bytes;
}

void TransposedReader::read(const ShardTensor& tensor, int64_t start, int64_t first, std::span<float> out) const {
  const DType type = dtype_of_stored(tensor.stored->type).value_or(DType::kFp32);
  const auto bytes = bytes_of(tensor, start, size_of(type));
  const Shape& shape = tensor.stored->shape;
  with_type(type, [&]<class T>(T) {
    read_transposed(reinterpret_cast<const T*>(bytes->data()), shape[shape.size() - 2], shape.back(), first, out);
  });
}

}  // namespace spillway

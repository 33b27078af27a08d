#include "tests/support/device.h"

#include "runtime/base/error.h"
#include "runtime/kernels/basic.h"

namespace spillway::test {
namespace {

constexpr int64_t kGuardBytes = 1024;
constexpr uint8_t kNan = 0xff;  // In every type.

}  // namespace

std::unique_ptr<Backend> make_backend(const std::string& name, bool deterministic, uint64_t delay_seed) {
  return name == "cuda" ? make_cuda_backend(deterministic) : make_cpu_backend({.delay_seed = delay_seed});
}

Device::Device(const std::string& name, bool deterministic)
    : backend_(make_backend(name, deterministic, 0)),
      stream_(backend_->make_stream()),
      kernels_(backend_->make_kernels(*stream_)) {}

Matrix Device::blank(DType type, int64_t rows, int64_t cols, View view) {
  Matrix matrix{nullptr, type, rows, cols};
  if (view != View::kCompact) matrix.stride = round_up(cols, 8) + (view == View::kStrided ? 16 : 3);
  const int64_t bytes = matrix.bytes() + 2 * kGuardBytes;
  MemoryHold memory = backend_->allocate(bytes);
  kernels_->of<BasicKernels>().fill(memory.get(), bytes, kNan);
  matrix.data = memory.get() + kGuardBytes + (view == View::kUnaligned ? size_of(type) : 0);
  allocations_.push_back({std::move(memory), bytes, matrix});
  return matrix;
}

Matrix Device::upload(const Table& values, DType type, View view) {
  const Matrix matrix = blank(type, values.rows, values.cols, view);
  std::string image(matrix.bytes(), static_cast<char>(kNan));
  values.store({reinterpret_cast<std::byte*>(image.data()), type, matrix.rows, matrix.cols, matrix.stride});
  copy(matrix.data, image.data(), matrix.bytes());
  return matrix;
}

Table Device::download(const Matrix& matrix) const {
  for (const auto& [memory, bytes, whole] : allocations_) {
    if (matrix.data < memory.get() || matrix.data >= memory.get() + bytes) continue;
    std::string image(bytes, '\0');
    copy(image.data(), memory.get(), bytes);
    const auto in_image = [&image, base = memory.get()](Matrix view) {
      view.data = reinterpret_cast<std::byte*>(image.data()) + (view.data - base);
      return view;
    };
    Table values(in_image(matrix));
    for (int64_t row = 0; row < whole.rows; ++row) {
      std::memset(in_image(whole).row_range(row, 1).data, kNan, whole.cols * size_of(whole.type));
    }
    if (image != std::string(bytes, static_cast<char>(kNan))) {
      fail("something was written outside a {} x {} matrix of {}", whole.rows, whole.cols, name_of(whole.type));
    }
    return values;
  }
  fail("the matrix is not in this device's memory");
}

void Device::copy(void* to, const void* from, int64_t bytes) const {
  if (bytes > 0) stream_->copy(static_cast<std::byte*>(to), static_cast<const std::byte*>(from), bytes);
  stream_->synchronize();
}

void Device::release() {
  stream_->synchronize();
  allocations_.clear();
}

}  // namespace spillway::test

#pragma once

#include <cstring>
#include <vector>

#include "runtime/kernels/backend.h"
#include "tests/support/table.h"

namespace spillway::test {

// "cpu", with streams that pause at random, or "cuda".
std::unique_ptr<Backend> make_backend(const std::string& name, bool deterministic = true, uint64_t delay_seed = 1);

// How a matrix lies in memory.
enum class View : uint8_t {
  kCompact,
  kStrided,    // With a gap after each row, and every row aligned.
  kUnaligned,  // With a gap, and no row aligned but by chance.
};

// A backend with one stream, and memory that starts as NaN.
class Device {
 public:
  explicit Device(const std::string& name, bool deterministic = false);

  Backend& backend() const { return *backend_; }
  Stream& stream() const { return *stream_; }
  Kernels& kernels() const { return *kernels_; }

  Matrix blank(DType type, int64_t rows, int64_t cols, View view = View::kCompact);
  Matrix upload(const Table& values, DType type, View view = View::kCompact);

  // Waits for the stream. Throws Error if anything was written between or around the rows that were allocated.
  Table download(const Matrix& matrix) const;

  template <class T>
  T* upload(const std::vector<T>& values) {
    const auto bytes = static_cast<int64_t>(values.size() * sizeof(T));
    std::byte* data = blank(DType::kBf16, 1, ceil_div<int64_t>(bytes, 2)).data;
    copy(data, values.data(), bytes);
    return reinterpret_cast<T*>(data);
  }

  template <class T>
  std::vector<T> download(const T* data, size_t count) const {
    std::vector<T> values(count);
    copy(values.data(), data, static_cast<int64_t>(count * sizeof(T)));
    return values;
  }

  void copy(void* to, const void* from, int64_t bytes) const;  // In either direction, and waits.
  void release();                                              // All matrices and arrays.

 private:
  struct Allocation {
    MemoryHold memory;
    int64_t bytes;
    Matrix matrix;
  };

  std::unique_ptr<Backend> backend_;
  std::unique_ptr<Stream> stream_;
  std::unique_ptr<Kernels> kernels_;
  std::vector<Allocation> allocations_;
};

}  // namespace spillway::test

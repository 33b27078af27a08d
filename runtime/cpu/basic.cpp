#include <cstring>

#include "runtime/cpu/rows.h"
#include "runtime/host/parallel.h"
#include "runtime/kernels/basic.h"

namespace spillway {
namespace {

class CpuBasicKernels final : public BasicKernels {
 public:
  void fill(std::byte* data, int64_t bytes, uint8_t value) override {
    parallel_blocks(bytes, int64_t{1} << 20,
                    [&](int64_t begin, int64_t end) { std::memset(data + begin, value, end - begin); });
  }

  void copy(Matrix from, Matrix to) override {
    for_each_row(to, [&]<class T>(T, int64_t row) {
      convert(from.row_range(row, 1).data, from.type, to.row<T>(row), to.type, to.cols);
    });
  }

  void add(Matrix a, Matrix b, Matrix out) override {
    for_each_row(out, [&]<class T>(T, int64_t row) {
      for (int64_t i = 0; i < out.cols; ++i)
        out.row<T>(row)[i] = narrow<T>(widen(a.row<T>(row)[i]) + widen(b.row<T>(row)[i]));
    });
  }
};

}  // namespace

std::unique_ptr<BasicKernels> BasicKernels::on_cpu() { return std::make_unique<CpuBasicKernels>(); }

}  // namespace spillway

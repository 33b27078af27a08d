#include <array>
#include <cmath>
#include <cstring>

#include "runtime/cpu/kernels.h"
#include "runtime/cpu/rows.h"

namespace spillway {

void CpuKernels::fill(std::byte* data, int64_t bytes, uint8_t value) {
  parallel_blocks(bytes, int64_t{1} << 20,
                  [&](int64_t begin, int64_t end) { std::memset(data + begin, value, end - begin); });
}

void CpuKernels::copy(Matrix from, Matrix to) {
  for_each_row(to, [&]<class T>(T, int64_t row) {
    convert(from.row_range(row, 1).data, from.type, to.row<T>(row), to.type, to.cols);
  });
}

void CpuKernels::add(Matrix a, Matrix b, Matrix out) {
  for_each_row(out, [&]<class T>(T, int64_t row) {
    for (int64_t i = 0; i < out.cols; ++i)
      out.row<T>(row)[i] = narrow<T>(widen(a.row<T>(row)[i]) + widen(b.row<T>(row)[i]));
  });
}

void CpuKernels::embed(const int32_t* ids, Matrix table, Matrix out) {
  for_each_row(out, [&]<class T>(T, int64_t row) {
    if (ids[row] < 0) {
      std::fill_n(out.row<T>(row), out.cols, T{});
    } else {
      std::copy_n(table.row<T>(ids[row]), out.cols, out.row<T>(row));
    }
  });
}

void CpuKernels::rotate(Matrix heads, const Rotation& rotation) {
  const int64_t pairs = std::ssize(rotation.frequencies);
  for_each_row(heads, [&]<class T>(T, int64_t row) {
    std::array<float, kMostRopePairs> cosines{};
    std::array<float, kMostRopePairs> sines{};
    for (int64_t i = 0; i < pairs; ++i) {
      const float angle = static_cast<float>(rotation.positions[row]) * rotation.frequencies[i];
      cosines[i] = std::cos(angle) * rotation.scale;
      sines[i] = std::sin(angle) * (rotation.inverse ? -rotation.scale : rotation.scale);
    }
    for (T* head = heads.row<T>(row); head < heads.row<T>(row) + heads.cols; head += 2 * pairs) {
      for (int64_t i = 0; i < pairs; ++i) {
        const float x = widen(head[i]);
        const float y = widen(head[i + pairs]);
        head[i] = narrow<T>(x * cosines[i] - y * sines[i]);
        head[i + pairs] = narrow<T>(y * cosines[i] + x * sines[i]);
      }
    }
  });
}

void CpuKernels::swiglu(Matrix gate_up, Matrix out) {
  for_each_row(out, [&]<class T>(T, int64_t row) {
    const T* in = gate_up.row<T>(row);
    for (int64_t i = 0; i < out.cols; ++i) {
      const float gate = widen(in[i]);
      out.row<T>(row)[i] = narrow<T>(gate / (1 + std::exp(-gate)) * widen(in[out.cols + i]));
    }
  });
}

void CpuKernels::swiglu_backward(Matrix gate_up, Matrix out_gradient, Matrix gate_up_gradient, Matrix out) {
  const int64_t width = out_gradient.cols;
  for_each_row(out_gradient, [&]<class T>(T, int64_t row) {
    for (int64_t i = 0; i < width; ++i) {
      const float gate = widen(gate_up.row<T>(row)[i]);
      const float up = widen(gate_up.row<T>(row)[width + i]);
      const float denominator = 1 + std::exp(-gate);
      const float sigmoid = 1 / denominator;
      const float gradient = widen(out_gradient.row<T>(row)[i]);
      gate_up_gradient.row<T>(row)[i] = narrow<T>(gradient * up * sigmoid * (1 + gate * (1 - sigmoid)));
      gate_up_gradient.row<T>(row)[width + i] = narrow<T>(gradient * gate * sigmoid);
      if (out) out.row<T>(row)[i] = narrow<T>(gate / denominator * up);
    }
  });
}

}  // namespace spillway

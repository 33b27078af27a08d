#include "runtime/cpu/kernels.h"
#include "runtime/cpu/rows.h"
#include "runtime/kernels/gelu.h"

namespace spillway {

void CpuKernels::gelu(Gelu kind, Matrix x, Matrix out) {
  for_each_row(out, [&]<class T>(T, int64_t row) {
    for (int64_t i = 0; i < out.cols; ++i) {
      const float value = widen(x.row<T>(row)[i]);
      out.row<T>(row)[i] = narrow<T>(value * gelu_gate(kind, value).value);
    }
  });
}

void CpuKernels::gelu_backward(Gelu kind, Matrix x, Matrix out_gradient, Matrix x_gradient) {
  for_each_row(x, [&]<class T>(T, int64_t row) {
    for (int64_t i = 0; i < x.cols; ++i) {
      const float value = widen(x.row<T>(row)[i]);
      const GeluGate gate = gelu_gate(kind, value);
      x_gradient.row<T>(row)[i] = narrow<T>(widen(out_gradient.row<T>(row)[i]) * (gate.value + value * gate.slope));
    }
  });
}

void CpuKernels::dropout(Matrix x, const Dropout& dropout, Matrix addend, Matrix out) {
  for_each_row(out, [&]<class T>(T, int64_t row) {
    const RandomKey key = dropout.row_key(row);
    for (int64_t i = 0; i < out.cols; ++i) {
      const float kept = widen(x.row<T>(row)[i]) * dropout.factor(key, i);
      out.row<T>(row)[i] = narrow<T>(addend ? kept + widen(addend.row<T>(row)[i]) : kept);
    }
  });
}

void CpuKernels::sum_by_position(Matrix x, const RowStarts& rows, const GradientSink& sink) {
  with_type(sink.values.type, [&]<class G>(G) {
    for_each_row(x.type, sink.values.rows, x.cols * rows.rows, [&]<class T>(T, int64_t position) {
      G* out = sink.values.row<G>(position);
      for (int64_t i = 0; i < x.cols; ++i) {
        float sum = 0;
        for (int64_t row = 0; row < rows.rows; ++row) {
          const int64_t token = rows.starts[row] + position;
          if (token < rows.starts[row + 1]) sum += widen(x.row<T>(token)[i]);
        }
        out[i] = sink.accumulate ? narrow_randomly<G>(widen(out[i]) + sum, sink.key.bits(position * x.cols + i))
                                 : narrow<G>(sum);
      }
    });
  });
}

}  // namespace spillway

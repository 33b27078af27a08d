#pragma once

#include "runtime/cuda/delta/gradients.cuh"

namespace spillway::delta {

constexpr int kGateThreads = 128;

// Sums the terms to the gradients of a and b. A warp takes a value head and the chunks of one row of the partial sums,
// and a lane two neighbouring tokens.
template <class T>
__global__ void __launch_bounds__(kGateThreads)
    delta_gates_kernel(const __grid_constant__ DeltaPiece piece, const Room room) {
  const int head = blockIdx.x * (kGateThreads / 32) + warp();
  if (head >= room.heads) return;
  float of_log_rate = 0;
  float of_step_bias = 0;
  for (int index = blockIdx.y; index < piece.cut.chunk_count; index += gridDim.y) {
    const DeltaChunk chunk = piece.cut.chunks[index];
    const Terms& terms = reinterpret_cast<const Terms*>(room.terms)[room.index(index, head)];
    const auto* from_start =
        reinterpret_cast<const float*>(room.record(index, head) + Record::kScalars + Record::kFromStart);
    float net[2] = {};
    float leaving[2] = {};
    DeltaGates gates[2];
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int token = 2 * lane() + i;
      gates[i] = DeltaGates::of<T>(piece, chunk.first + min(token, chunk.length - 1), head);
      for (const auto& part : terms.reaching) net[i] += part[token];
      for (const auto& part : terms.staying) net[i] -= part[token];
      for (const auto& part : terms.leaving) leaving[i] += part[token];
    }
    float passing = 0;
    for (int part = 0; part < kGradientThreads / 32; ++part) passing += terms.passing[part];
    const float later = __shfl_xor_sync(~0U, sum_before(__shfl_xor_sync(~0U, net[0] + net[1], 31)), 31);
    const float others = passing * from_start[kDeltaChunk - 1] + sum_before(leaving[0] + leaving[1]) + later;
    const float of_log_decay[2] = {others + (net[0] + net[1]), others + (leaving[0] + net[1])};
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int token = 2 * lane() + i;
      if (token >= chunk.length) continue;
      // Nothing passes over a row's first token, so its sum is only rounding.
      const float gradient = token + chunk.before > 0 ? of_log_decay[i] : 0;
      const float beta = gates[i].beta;
      T* row = piece.gates_gradient.row<T>(chunk.first + token);
      row[head] = narrow<T>(terms.written[token] * (1 - beta) / fmaxf(beta, 1e-30F));
      row[room.heads + head] = narrow<T>(gradient * gates[i].slope);
      of_log_rate += gradient * gates[i].log_decay;
      of_step_bias += gradient * gates[i].slope;
    }
  }
  of_log_rate = sum_lanes<1, 32>(of_log_rate);
  of_step_bias = sum_lanes<1, 32>(of_step_bias);
  if (lane() != 0) return;
  piece.partials.log_rates.row<float>(blockIdx.y)[head] += of_log_rate;
  piece.partials.step_biases.row<float>(blockIdx.y)[head] += of_step_bias;
}

}  // namespace spillway::delta

#pragma once

#include <span>

#include "runtime/kernels/backend.h"
#include "runtime/ranks/world.h"
#include "runtime/schedule/program.h"

namespace spillway {

// One gradient, or this rank's shard of it. A shard may be empty.
struct ClippedTensor {
  Matrix values;  // Contiguous.
  Space space = Space::kHost;
  bool sharded = false;  // Otherwise all ranks have the same values, and they count once.
};

// As torch.nn.utils.clip_grad_norm_, for tensors outside a session: scales them so that their joint p-norm is at most
// `max_norm`, and returns the norm before that. A `max_norm` of 0, or a norm that is not finite, leaves them alone.
//
// All ranks call it together and get the same bits. Work that writes the tensors must have ended. `device` may be null
// if all are on the host; up to 8 MiB of its memory are used.
double clip_grad_norm(World& world, Backend* device, std::span<const ClippedTensor> tensors, double max_norm,
                      double p = 2);

}  // namespace spillway

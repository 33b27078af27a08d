#pragma once

// Where a plan's bytes and seconds go.

#include "placement/plan.h"

namespace spillway {

using BytesByKind = std::array<int64_t, kBufferKinds>;

// What holds data in that space when the most does.
BytesByKind peak_contents(const Plan& plan, Space space);

// The most that weights, gradients and optimizer state take in both spaces together, with every copy of them.
int64_t peak_state_bytes(const Plan& plan);

// Seconds a step that each stream works, by the plan's prediction. Here and below, collectives that run on the compute
// stream count for the layer stream.
std::array<double, kStreams> busy_seconds(const Plan& plan);

// Seconds a step that the compute stream stands still, by the stream whose work it is, in the end, waiting for.
std::array<double, kStreams> stall_seconds(const Plan& plan);

// Bytes a step that cross the link on that stream.
int64_t moved_bytes(const Plan& plan, StreamId stream);

}  // namespace spillway

#pragma once

#include <string_view>
#include <vector>

#include "chunks/state/update_part.h"
#include "optim/update/update_rule.h"

namespace spillway {

enum class VectorUnit : uint8_t { kPortable, kAvx2, kAvx512 };

std::string_view name_of(VectorUnit unit);

// Those that this processor has, the widest last. They all give the same bits.
std::vector<VectorUnit> vector_units();
VectorUnit widest_vector_unit();

// AdamW, or SGD where the format has no moments, in one pass over memory. A half needs fp32 moments.
void update_on_cpu(const UpdateSpan& span, const UpdateCoefficients& coefficients, VectorUnit unit,
                   UpdatePart part = UpdatePart::kWhole);

#ifdef SPILLWAY_HAS_CUDA
void update_on_gpu(const UpdateSpan& span, const UpdateCoefficients& coefficients, void* cuda_stream);
#endif

// On the GPU if there is a stream, and on the CPU if it is null.
void update(const UpdateSpan& span, const UpdateCoefficients& coefficients, void* cuda_stream);

}  // namespace spillway

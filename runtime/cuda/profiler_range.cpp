#include "runtime/kernels/profiler_range.h"

#include <nvtx3/nvToolsExt.h>

namespace spillway {

// NOLINTNEXTLINE(bugprone-suspicious-stringview-data-usage): names are literals, and a copy would allocate.
ProfilerRange::ProfilerRange(std::string_view name) { nvtxRangePushA(name.data()); }

ProfilerRange::~ProfilerRange() { nvtxRangePop(); }

}  // namespace spillway

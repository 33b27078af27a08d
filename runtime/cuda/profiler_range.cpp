#include "runtime/profiler_range.h"

#include <nvtx3/nvToolsExt.h>

namespace spillway {

ProfilerRange::ProfilerRange(std::string_view name) { nvtxRangePushA(name.data()); }

ProfilerRange::~ProfilerRange() { nvtxRangePop(); }

}  // namespace spillway

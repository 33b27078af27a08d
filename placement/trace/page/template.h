#pragma once

#include <string_view>

namespace spillway {

constexpr std::string_view kTraceDataMark = "TRACE_DATA";

// trace.html with its style and its scripts, and kTraceDataMark where the data goes.
std::string_view trace_page_template();

}  // namespace spillway

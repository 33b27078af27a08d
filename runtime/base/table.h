#pragma once

#include <string>
#include <vector>

namespace spillway {

using Cells = std::vector<std::string>;

// Indented columns as wide as their cells. The first `left_columns` are aligned left, and the others right.
std::string format_table(const std::vector<Cells>& rows, size_t left_columns = 1);

}  // namespace spillway

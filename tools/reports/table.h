#pragma once

#include <string>
#include <vector>

namespace spillway {

// Indented columns as wide as their cells. The first `left_columns` are aligned left, and the others right.
std::string format_table(const std::vector<std::vector<std::string>>& rows, size_t left_columns = 1);

}  // namespace spillway

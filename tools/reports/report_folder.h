#pragma once

#include <filesystem>

namespace spillway {

// Makes the folder that --out names, or refuses, so that no measurement is lost for want of a place to write it.
void prepare_report_folder(const std::filesystem::path& folder);

}  // namespace spillway

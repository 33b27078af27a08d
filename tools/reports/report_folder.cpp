#include "tools/reports/report_folder.h"

#include <unistd.h>

#include <cerrno>

#include "runtime/base/error.h"

namespace spillway {

void prepare_report_folder(const std::filesystem::path& folder) {
  std::error_code error;
  std::filesystem::create_directories(folder, error);
  if (!error && access(folder.c_str(), W_OK | X_OK) != 0) error.assign(errno, std::generic_category());
  if (error)
    refuse("cannot write into {}: {}; give --out a folder that you can write", folder.string(), error.message());
}

}  // namespace spillway

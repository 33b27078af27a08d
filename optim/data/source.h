#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "runtime/base/error.h"

namespace spillway::data {

// What one --data names.
struct Source {
  std::string name;
  std::vector<std::filesystem::path> files;  // Its shards, in order.
  double weight = 1;                         // How many times its rows come in an epoch.
};

// Reads PLACE[,weight=X][,split=NAME][,config=NAME][,revision=NAME], where PLACE is a file, a folder or a hub data set,
// which is downloaded. A path that exists is always taken whole, whatever is in its name.
Source find_source(const std::string& given, bool for_evaluation, const Notify& notify);

std::string lower_case_extension(const std::filesystem::path& path);

}  // namespace spillway::data

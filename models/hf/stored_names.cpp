#include "models/hf/stored_names.h"

#include <nlohmann/json.hpp>

#include "runtime/io/file.h"
#include "runtime/io/json.h"

namespace spillway {
namespace {

constexpr const char* kFile = "export_names.json";

}  // namespace

void write_stored_names(const std::filesystem::path& folder, const StoredNames& names) {
  if (!names.empty()) write_text(folder / kFile, nlohmann::json(names).dump(2) + "\n");
}

StoredNames read_stored_names(const std::filesystem::path& folder) {
  StoredNames names;
  if (!std::filesystem::exists(folder / kFile)) return names;
  const Json stored = Json::read(folder / kFile);
  for (const std::string& name : stored.keys()) names[name] = stored[name].text();
  return names;
}

}  // namespace spillway

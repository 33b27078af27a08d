#include "optim/data/hub.h"

#include <algorithm>
#include <cctype>

#include "optim/data/python.h"
#include "runtime/base/printable.h"

namespace spillway {
namespace {

// "name" or "owner/name". Anything else is a path, and is not sent to the hub.
bool is_hub_name(const std::string& name) {
  const auto allowed = [](unsigned char c) { return std::isalnum(c) || c == '-' || c == '_' || c == '.' || c == '/'; };
  return !name.empty() && std::ranges::all_of(name, allowed) && std::ranges::count(name, '/') <= 1 &&
         name.front() != '.' && name.front() != '/' && name.back() != '/' && name.find("..") == name.npos;
}

}  // namespace

std::filesystem::path resolve_model(const std::string& folder_or_hub_name, bool with_weights, const Notify& notify) {
  const std::string shown = printable(folder_or_hub_name);
  std::error_code ignored;
  if (std::filesystem::is_directory(folder_or_hub_name, ignored)) return folder_or_hub_name;
  if (std::filesystem::exists(folder_or_hub_name, ignored)) {
    refuse("the model '{}' is a file; name the folder that holds config.json", shown);
  }
  if (!is_hub_name(folder_or_hub_name)) {
    refuse("the model '{}' is neither a folder nor a hub name such as Qwen/Qwen3-8B; check the path", shown);
  }
  data::Python python(folder_or_hub_name, "", notify);
  python.send("download", with_weights ? "true" : "false");
  return python.receive();
}

}  // namespace spillway

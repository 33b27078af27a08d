#include "models/hf/destination.h"

#include "models/adapters/peft_names.h"
#include "models/hf/model_files.h"
#include "models/hf/shards.h"
#include "runtime/base/error.h"

namespace spillway {
namespace {

namespace fs = std::filesystem;

bool lies_in(const fs::path& folder, const fs::path& outer) {
  std::error_code absent;
  for (fs::path at = fs::canonical(folder, absent); !at.empty() && at.has_relative_path(); at = at.parent_path()) {
    if (fs::equivalent(at, outer, absent)) return true;
  }
  return false;
}

bool leads_through(fs::path file, const fs::path& folder) {
  constexpr int kMostLinks = 40;  // As many as Linux follows.
  std::error_code error;
  for (int links = 0; links < kMostLinks && fs::is_symlink(file, error); ++links) {
    file = file.parent_path() / fs::read_symlink(file, error);
    if (lies_in(file.parent_path(), folder)) return true;
  }
  return false;
}

void refuse_hub_cache(const fs::path& out) {
  std::error_code error;
  for (fs::path at = fs::weakly_canonical(fs::absolute(out), error); at.has_relative_path(); at = at.parent_path()) {
    if (!at.filename().native().starts_with("models--") || !fs::exists(at / "snapshots", error)) continue;
    refuse("{} is in Hugging Face's cache, where it would pass for the hub's model; write the export elsewhere",
           out.string());
  }
}

// Refuses a place that takes no export.
bool exists_as_folder(const fs::path& out) {
  refuse_hub_cache(out);
  std::error_code error;
  if (!fs::exists(out, error)) return false;
  if (!fs::is_directory(out, error)) refuse("{} is a file; name a folder instead", out.string());
  return true;
}

}  // namespace

bool is_part_of_export(const fs::path& name) {
  const bool shard = name.native().starts_with("model-") && name.extension() == ".safetensors";
  return shard || name == kSingleWeightsFile || name == kWeightsIndexFile || name == kConfigFile || is_companion(name);
}

void check_apart(const fs::path& source, const fs::path& out) {
  bool changes = lies_in(source, out);
  std::error_code absent;
  for (const fs::directory_entry& entry : fs::directory_iterator(source, absent)) {
    const fs::path name = entry.path().filename();
    if (is_part_of_export(name) || name.extension() == ".safetensors") changes |= leads_through(entry, out);
  }
  if (changes) refuse("the export would replace the model that it came from, in {}; write it elsewhere", out.string());
}

void check_model_destination(const fs::path& out) {
  if (!exists_as_folder(out)) return;
  std::error_code error;
  if (fs::exists(out / kAdapterConfigFile, error)) {
    refuse("{} holds an adapter, which transformers would load with the model; write the export elsewhere",
           out.string());
  }
  if (!fs::is_empty(out, error) && !fs::exists(out / kConfigFile, error)) {
    refuse("{} exists and is not a model folder; move it, or write the export elsewhere", out.string());
  }
}

void check_adapter_destination(const fs::path& out) {
  if (!exists_as_folder(out)) return;
  std::error_code error;
  if (fs::exists(out / kConfigFile, error)) {
    refuse(
        "{} holds a model, which transformers would from then on load with the adapter; give the adapter a folder of "
        "its own",
        out.string());
  }
}

}  // namespace spillway

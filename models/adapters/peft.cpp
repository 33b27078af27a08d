#include "models/adapters/peft.h"

#include <algorithm>

#include "models/adapters/companions.h"
#include "models/adapters/peft_contents.h"
#include "models/hf/destination.h"
#include "runtime/base/error.h"

namespace spillway {
namespace {

namespace fs = std::filesystem;

constexpr const char* kPartial = ".adapter.spillway-partial";

}  // namespace

BaseExcerpt base_excerpt(const std::vector<TensorInfo>& tensors, const TensorSource& base, const Lora& lora,
                         const TensorNames& names) {
  BaseExcerpt excerpt;
  for (const auto& [name, shape] : tensors) {
    if (const std::optional<std::string> table = table_changed_by(name)) {
      std::vector<float>& rows = excerpt[name] = std::vector<float>(element_count(shape));
      for (int64_t row = 0; row < shape[0]; ++row)
        base.read(*table + ".weight", lora.tokens.at(row) * shape[1],
                  std::span(rows).subspan(row * shape[1], shape[1]));
    } else if (names.twin_of(name) && !lora.owns(name) && lora.owns(names.embedding + ".weight")) {
      base.read(name, 0, excerpt[name] = std::vector<float>(element_count(shape)));
    }
  }
  return excerpt;
}

void check_adapter_export(const ModelFiles& files, const fs::path& out, const Lora& lora) {
  check_adapter_destination(out);
  std::error_code error;
  if (fs::exists(out / kAdapterConfigFile, error)) return check_apart(files.location(), out);
  for (const std::string& name : companions_for(files, lora).names()) {
    if (!fs::exists(out / name, error) ||
        without_byte_order_mark(read_text(out / name, kGiB)) == without_byte_order_mark(files.text(name)))
      continue;
    refuse("the adapter would replace {}; give it a folder of its own", (out / name).string());
  }
}

void export_adapter(const ModelFiles& files, const fs::path& out, const TrainedAdapter& adapter) try {
  check_adapter_export(files, out, adapter.lora);
  const fs::path partial = out / kPartial;
  fs::remove_all(partial);
  fs::create_directories(partial);
  const PeftContents contents(adapter);
  contents.write_weights(partial / kAdapterWeightsFile);
  const ModelFiles companions = companions_for(files, adapter.lora);
  companions.write_to(partial);
  write_text(partial / kAdapterConfigFile, contents.config());

  std::vector<std::string> names = companions.names();
  for (const fs::path& earlier : companions_in(out)) {
    if (std::ranges::count(names, earlier.filename().string()) == 0) fs::remove_all(earlier);
  }

  // Renaming replaces a link, and never writes to the file behind it. The config comes last, since it makes the folder
  // an adapter.
  names.insert(names.end(), {kAdapterWeightsFile, kAdapterConfigFile});
  for (const std::string& name : names) {
    if (const fs::path inner = (out / name).parent_path(); fs::path(name).has_parent_path()) {
      if (fs::is_symlink(inner)) fs::remove(inner);
      fs::create_directory(inner);
    }
    fs::rename(partial / name, out / name);
  }
  fs::remove_all(partial);
  File::open_folder(out).sync();
} catch (const fs::filesystem_error& error) {
  fail("cannot write the adapter to {}: {}", out.string(), error.code().message());
}

}  // namespace spillway

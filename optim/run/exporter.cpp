#include "optim/run/exporter.h"

#include "models/adapters/lora.h"
#include "models/adapters/peft.h"
#include "models/hf/companions.h"
#include "models/hf/config.h"
#include "models/hf/export.h"
#include "runtime/io/file.h"

namespace spillway {
namespace {

namespace fs = std::filesystem;

// A hub name, or a path that holds from any folder.
std::string base_model_name(const Settings& options) {
  std::error_code no_folder;
  const std::filesystem::path folder = std::filesystem::canonical(options.model, no_folder);
  return no_folder ? options.model : folder.string();
}

}  // namespace

Exporter::Exporter(const Blueprint& blueprint, const SourceModel::Weights& weights)
    : blueprint_(blueprint), type_(blueprint.options().export_dtype.value_or(weights.stored_type)) {}

int64_t Exporter::bytes() const {
  int64_t bytes = 0;
  for (const TensorInfo& tensor : blueprint_.step().graph().tensors())
    bytes += element_count(tensor.shape) * size_of(type_);
  return bytes;
}

void Exporter::check(const ExportFolders& folders) const {
  if (folders.model.empty()) return;
  check_export(blueprint_.model().folder(), folders.model, without_adapters(blueprint_.step().graph().tensors()),
               type_);
}

void Exporter::write(Session& session, const ExportFolders& folders) const {
  const Settings& options = blueprint_.options();
  const std::vector<TensorInfo> tensors = blueprint_.step().graph().tensors();
  read_on_first_rank(blueprint_.world(), session.state(), Field::kWeight, [&](const TensorSource& trained) {
    const double alpha = options.lora_alpha.value_or(0);
    if (options.lora_alpha && !folders.adapter.empty()) {
      export_adapter(folders.adapter, tensors, trained, alpha, base_model_name(options));
      blueprint_.notify()(fmt::format("Wrote {}.", folders.adapter.string()));
    }
    if (folders.model.empty()) return;
    export_model(blueprint_.model().folder(), folders.model, without_adapters(tensors),
                 *with_adapters_merged(trained, tensors, alpha), type_);
    blueprint_.notify()(fmt::format("Wrote {}.", folders.model.string()));
  });
}

void Exporter::describe(RunRecord& record) const {
  record.export_type = type_;
  if (blueprint_.options().lora_alpha) record.settings["lora-base"] = base_model_name(blueprint_.options());
}

void Exporter::add_model_files(const fs::path& checkpoint) const {
  const fs::path& model = blueprint_.model().folder();
  const fs::path folder = checkpoint / kModelFilesFolder;
  fs::create_directory(folder);
  write_text(folder / kConfigFile, read_text(model / kConfigFile, kMaxJsonBytes));
  copy_companions(model, folder);
}

}  // namespace spillway

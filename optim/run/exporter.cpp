#include "optim/run/exporter.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "chunks/checkpoint/series.h"
#include "models/adapters/merge.h"
#include "models/adapters/targets.h"
#include "models/hf/config.h"
#include "models/hf/destination.h"
#include "runtime/io/safetensors_writer.h"
#include "runtime/ranks/together.h"

namespace spillway {
namespace {

namespace fs = std::filesystem;

// In a checkpoint's model folder, where they are not empty.
constexpr const char* kUnusedFile = "unused.safetensors";
constexpr const char* kOtherTypesFile = "export_types.json";

// Among its settings.
constexpr const char* kSourceFolder = "model-folder";
constexpr const char* kSeed = "export-seed";
constexpr const char* kBase = "lora-base";
constexpr const char* kBaseRevision = "lora-base-revision";
constexpr const char* kBaseTensors = "lora-base-tensors";

std::string recorded_in(const CheckpointReader& checkpoint, const std::string& key) {
  const auto found = checkpoint.record().settings.find(key);
  return found == checkpoint.record().settings.end() ? "" : found->second;
}

AdapterBase base_of(const SourceModel& model, const SourceModel::Weights& weights) {
  return weights.files ? AdapterBase{model.name(), model.revision()} : AdapterBase{};
}

bool is_resumed(const Settings& options) {
  return !options.overwrite && !options.out.empty() && !CheckpointSeries(options.out / kSeriesFolder).steps().empty();
}

}  // namespace

Exporter::Exporter(const Blueprint& blueprint, const SourceModel::Weights& weights)
    : blueprint_(blueprint),
      weights_(weights),
      stored_(blueprint.step().graph(), weights, nullptr),
      base_(base_of(blueprint.model(), weights)),
      base_tensors_(weights.identity.at(kTensorsIdentity)) {
  const Settings& options = blueprint.options();
  fail_together(blueprint.world(), [&] {
    if (options.lora_rank == 0 || options.init_from.empty() || !weights.files || is_resumed(options)) return;
    check_base_of(CheckpointReader(find_checkpoint(options.init_from), kWeightsOnly));
  });
}

void Exporter::check_base_of(const CheckpointReader& start) const {
  if (recorded_in(start, kBaseTensors) == base_tensors_) return;
  const std::vector<TensorInfo> tensors = blueprint_.step().graph().tensors();
  start.require_tensors(tensors);
  for (const TensorInfo& tensor : without_adapters(tensors)) {
    if (has_values_of(start, *weights_.source, tensor)) continue;
    const std::string theirs = recorded_in(start, kBase);
    refuse(
        "the adapter in {} was trained on another model than {}: their {} differ. Give its base{} as --model, or "
        "export it and train the export",
        start.folder().string(), blueprint_.options().model, tensor.name,
        theirs.empty() ? "" : fmt::format(", {},", theirs));
  }
}

// The frozen tensors are the checkpoint's, so after --allow-change model the base is still the one that it names.
void Exporter::take_base_of(const CheckpointReader& start) {
  const std::string tensors = recorded_in(start, kBaseTensors);
  if (tensors == base_tensors_ || !weights_.files) return;
  const auto is_ours = [&](const TensorInfo& tensor) { return has_values_of(start, *weights_.source, tensor); };
  if (std::ranges::all_of(without_adapters(blueprint_.step().graph().tensors()), is_ours)) return;
  const AdapterBase theirs{recorded_in(start, kBase), recorded_in(start, kBaseRevision)};
  const bool is_known = theirs.name != base_.name || theirs.revision != base_.revision;
  base_ = is_known ? theirs : AdapterBase{};
  base_tensors_ = tensors;
  blueprint_.notify()(
      fmt::format("warning: the frozen weights of {} are not those of --model, so the adapter will name {} as its base",
                  start.folder().string(), base_.name.empty() ? "no model" : base_.name));
}

void Exporter::hold(const fs::path& checkpoint) {
  const Settings& options = blueprint_.options();
  if (options.no_save && !options.open_ended) return;
  fail_together(blueprint_.world(), [&] {
    const auto start = checkpoint.empty() ? nullptr : std::make_shared<CheckpointReader>(checkpoint, kWeightsOnly);
    stored_ = StoredTensors(blueprint_.step().graph(), weights_, start);
    base_ = base_of(blueprint_.model(), weights_);
    base_tensors_ = weights_.identity.at(kTensorsIdentity);
    if (start && options.lora_rank > 0) take_base_of(*start);
    if (blueprint_.world().rank() != 0 || stored_.bytes() == 0) return;
    try {
      std::error_code error;
      const fs::path folder = fs::is_directory(options.out, error) ? options.out : fs::temp_directory_path(error);
      require_free_disk(folder, 2 * stored_.bytes(), "a copy of the frozen and unused tensors, and room beside it,");
      stored_.copy_to_disk_of(folder);
    } catch (const Refusal& refusal) {
      blueprint_.notify()(fmt::format(
          "warning: exports will read the model's weight files again, so do not write to them: {}", refusal.what()));
    }
  });
}

ExportedTensors Exporter::exported_tensors() const {
  const Settings& options = blueprint_.options();
  ExportedTensors tensors{.model = without_adapters(blueprint_.step().graph().tensors()),
                          .type = options.export_dtype.value_or(weights_.stored_type),
                          .unused = stored_.unused(),
                          .seed = options.seed};
  if (weights_.files) tensors.stored_names = weights_.files->stored_names();
  if (options.export_dtype || !weights_.files) return tensors;
  for (const TensorInfo& tensor : tensors.model)
    tensors.other_types[tensor.name] = weights_.files->type_of(tensor.name);
  for (const ShardTensor& tensor : tensors.unused) {
    tensors.other_types[tensor.stored->name] = dtype_of_stored(tensor.stored->type).value_or(tensors.type);
  }
  std::erase_if(tensors.other_types, [&](const auto& entry) { return entry.second == tensors.type; });
  return tensors;
}

int64_t Exporter::bytes() const {
  int64_t bytes = exported_tensors().bytes() + blueprint_.model().files().bytes();
  for (const TensorInfo& tensor : blueprint_.step().graph().tensors()) {
    if (is_adapter(tensor.name)) bytes += element_count(tensor.shape) * size_of(DType::kFp32);
  }
  return bytes;
}

int64_t Exporter::checkpoint_bytes() const {
  return stored_.wider_bytes() + stored_.unused_bytes() + blueprint_.model().files().bytes();
}

void Exporter::check(const ExportFolders& folders) const {
  const SourceModel& model = blueprint_.model();
  const Lora lora = model.lora(blueprint_.options());
  if (lora.rank > 0 && !folders.adapter.empty()) check_adapter_export(model.files(), folders.adapter, lora);
  if (!folders.model.empty()) check_export(model.files(), folders.model, exported_tensors());
}

void Exporter::write(Session& session, const ExportFolders& folders) const {
  const ModelFiles& files = blueprint_.model().files();
  const Lora lora = blueprint_.model().lora(blueprint_.options());
  const std::vector<TensorInfo> tensors = blueprint_.step().graph().tensors();
  read_on_first_rank(blueprint_.world(), session.state(), Field::kWeight, [&](const TensorSource& in_session) {
    const std::unique_ptr<TensorSource> trained = stored_.over(in_session);
    if (lora.rank > 0 && !folders.adapter.empty()) {
      export_adapter(files, folders.adapter, tensors, *trained, lora, base_);
      blueprint_.notify()(fmt::format("Wrote {}.", folders.adapter.string()));
    }
    if (folders.model.empty()) return;
    export_model(files, folders.model, exported_tensors(),
                 *with_adapters_merged(*trained, tensors, lora, blueprint_.config()));
    blueprint_.notify()(fmt::format("Wrote {}.", folders.model.string()));
  });
}

RankState Exporter::with_stored(RankState state) const {
  return stored_.in_checkpoint(std::move(state), blueprint_.world().rank() == 0);
}

void Exporter::describe(RunRecord& record) const {
  const Settings& options = blueprint_.options();
  record.export_type = options.export_dtype.value_or(weights_.stored_type);
  record.settings.insert(weights_.identity.begin(), weights_.identity.end());
  record.settings[kSeed] = std::to_string(options.seed);
  record.settings[kSourceFolder] = blueprint_.model().files().location();
  if (options.lora_rank == 0) return;
  record.settings[kBase] = base_.name;
  record.settings[kBaseTensors] = base_tensors_;
  if (!base_.revision.empty()) record.settings[kBaseRevision] = base_.revision;
}

void Exporter::add_model_files(const fs::path& checkpoint) const {
  const fs::path folder = checkpoint / kModelFolder;
  blueprint_.model().files().write_to(folder);
  write_stored_names(folder, exported_tensors().stored_names);
  nlohmann::json types;
  for (const auto& [name, type] : exported_tensors().other_types) types[name] = stored_name_of(type);
  if (!types.empty()) write_text(folder / kOtherTypesFile, types.dump(2) + "\n");

  std::vector<StoredTensor> unused;
  for (const ShardTensor& tensor : stored_.unused()) unused.push_back(*tensor.stored);
  if (unused.empty()) return;
  SafetensorsWriter writer(folder / kUnusedFile, unused, {{"format", "pt"}});
  for (const ShardTensor& tensor : stored_.unused()) writer.copy(*tensor.file, *tensor.stored);
  writer.finish();
}

CheckpointExporter::CheckpointExporter(const fs::path& checkpoint)
    : checkpoint_(checkpoint, kWeightsOnly), files_(checkpoint / kModelFolder) {}

std::string CheckpointExporter::recorded(const std::string& key) const { return recorded_in(checkpoint_, key); }

bool CheckpointExporter::has_adapter() const { return checkpoint_.record().settings.contains(kBase); }

Lora CheckpointExporter::lora() const {
  if (!has_adapter()) return {};
  return {.rank = Json::parse(recorded("lora-rank"), "the checkpoint's lora-rank").integer(1, 4096),
          .alpha = Json::parse(recorded("lora-alpha"), "the checkpoint's lora-alpha").number(),
          .targets = recorded("lora-target") == "left out" ? std::vector<std::string>()
                                                           : split_lists({recorded("lora-target")}),
          .tokens = recorded_lora_tokens(checkpoint_.record().settings)};
}

// By its place, in case it was edited, and by its content, in case it was moved.
void CheckpointExporter::check_apart_from_source(const fs::path& out) const {
  for (const char* key : {kSourceFolder, kBase}) {
    if (const fs::path source = recorded(key); source.is_absolute()) check_apart(source, out);
  }
  if (holds_model(out, checkpoint_.record().settings)) {
    refuse("the export would replace the model that it came from, in {}; write it elsewhere", out.string());
  }
}

void CheckpointExporter::write_adapter(const fs::path& out) const {
  if (std::error_code absent; fs::exists(out / kAdapterConfigFile, absent)) check_apart_from_source(out);
  export_adapter(files_, out, checkpoint_.manifest().tensors, CheckpointSource(checkpoint_, Field::kWeight), lora(),
                 {recorded(kBase), recorded(kBaseRevision)});
}

void CheckpointExporter::write_model(const fs::path& out, std::optional<DType> type, int64_t max_shard_bytes) const {
  check_apart_from_source(out);
  const std::vector<TensorInfo>& all = checkpoint_.manifest().tensors;
  const std::string seed = recorded(recorded(kSeed).empty() ? "seed" : kSeed);
  ExportedTensors tensors{.model = without_adapters(all),
                          .type = type.value_or(checkpoint_.record().export_type),
                          .seed = std::strtoull(seed.c_str(), nullptr, 10),
                          .max_shard_bytes = max_shard_bytes};
  const fs::path folder = checkpoint_.folder() / kModelFolder;
  tensors.stored_names = read_stored_names(folder);
  if (!type && fs::exists(folder / kOtherTypesFile)) {
    const Json types = Json::read(folder / kOtherTypesFile);
    for (const std::string& name : types.keys())
      tensors.other_types[name] = dtype_of_stored(types[name].text()).value_or(tensors.type);
  }
  std::optional<SafetensorsReader> unused;
  if (fs::exists(folder / kUnusedFile)) {
    for (const StoredTensor& tensor : unused.emplace(folder / kUnusedFile).tensors())
      tensors.unused.push_back({&*unused, &tensor});
    std::ranges::sort(tensors.unused, {}, [](const ShardTensor& tensor) { return tensor.stored->name; });
  }
  const CheckpointSource trained(checkpoint_, Field::kWeight);
  export_model(files_, out, tensors, *with_adapters_merged(trained, all, lora(), read_model_config(files_.config())));
}

}  // namespace spillway

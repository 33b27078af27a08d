#include "optim/run/later_export.h"

#include <algorithm>

#include "chunks/checkpoint/series.h"
#include "models/adapters/companions.h"
#include "models/adapters/merge.h"
#include "models/adapters/peft_adapter.h"
#include "models/hf/config.h"
#include "models/hf/destination.h"
#include "optim/run/base_model.h"
#include "optim/run/exporter.h"
#include "optim/session/lora_settings.h"

namespace spillway {
namespace {

namespace fs = std::filesystem;

// The base as the run had it, quantised alike. No weight stays in memory.
struct ReopenedBase {
  Settings settings;
  SourceModel model;
  std::vector<TensorInfo> tensors;
  SourceModel::Weights weights;

  ReopenedBase(Settings given, const Identity& recorded, const Notify& notify)
      : settings(std::move(given)), model(settings, true, notify, recorded) {
    model.complete_lora(settings);
    settings.grad_dtype = settings.precision = settings.precision.value_or(DType::kFp32);
    const Graph graph = model.graph(settings, {}, {});
    tensors = graph.tensors();
    weights = model.open_weights(settings, graph);
  }

  void require(const AdapterBase& theirs, const fs::path& adapter) const {
    const AdapterBase ours = base_of(model, settings, weights);
    if (!theirs.tensors.empty() && theirs.tensors != ours.tensors)
      refuse_other_base(adapter, theirs, settings.model, ours);
  }
};

void name_base(Settings& settings, const AdapterBase& base, const ModelExport& request, const fs::path& adapter) {
  settings.model = request.base.empty() ? base.name : request.base;
  if (settings.model == base.name) settings.revision = base.revision;
  if (std::error_code absent;
      request.base.empty() && (base.name.empty() || (base.name.starts_with('/') && !fs::exists(base.name, absent)))) {
    refuse("{} holds only an adapter, and its base {}; name that with --model", adapter.string(),
           base.name.empty() ? "has no name" : "is no longer in " + base.name);
  }
}

}  // namespace

CheckpointExporter::CheckpointExporter(const fs::path& checkpoint)
    : checkpoint_(checkpoint, kWeightsOnly),
      files_(checkpoint / kModelFolder),
      config_(read_model_config(files_.config())) {}

std::string CheckpointExporter::recorded(const std::string& key) const {
  const Identity& settings = checkpoint_.record().settings;
  return settings.contains(key) ? settings.at(key) : "";
}

bool CheckpointExporter::has_adapter() const { return spillway::has_adapter(checkpoint_.record()); }

Lora CheckpointExporter::lora() const {
  if (!has_adapter()) return {};
  const Identity& settings = checkpoint_.record().settings;
  return lora_of(recorded_lora_settings(settings), config_.names, recorded_lora_tokens(settings));
}

// By its place, in case it was edited, and by its content, in case it was moved.
void CheckpointExporter::check_apart_from_source(const fs::path& out) const {
  for (const fs::path source : {recorded(kSourceFolder), recorded_base(checkpoint_.record()).name}) {
    if (source.is_absolute()) check_apart(source, out);
  }
  if (holds_model(out, checkpoint_.record().settings)) {
    refuse("the export would replace the model that it came from, in {}; write it elsewhere", out.string());
  }
}

void CheckpointExporter::write_adapter(const fs::path& out) const {
  if (is_peft_adapter(out)) check_apart_from_source(out);
  const std::vector<TensorInfo>& tensors = checkpoint_.manifest().tensors;
  const CheckpointSource values(checkpoint_, Field::kWeight);
  const Lora lora = this->lora();
  BaseExcerpt excerpt;
  if (!checkpoint_.record().without_base) excerpt = base_excerpt(tensors, values, lora, config_.names);
  if (const fs::path path = checkpoint_.folder() / kModelFolder / kExcerptFile; fs::exists(path)) {
    const SafetensorsReader file(path);
    for (const StoredTensor& tensor : file.tensors()) excerpt[tensor.name] = file.read_all(tensor.name);
  }
  export_adapter(files_, out, {config_, lora, tensors, values, recorded_base(checkpoint_.record()), excerpt});
}

void CheckpointExporter::write_model(const ModelExport& request) const {
  const RunRecord& record = checkpoint_.record();
  if (!request.base.empty() && !record.without_base) {
    refuse("{} holds the whole model, so it needs no base; leave out --model", checkpoint_.folder().string());
  }
  check_apart_from_source(request.out);
  check_model_destination(request.out);
  const fs::path folder = checkpoint_.folder() / kModelFolder;
  const std::string seed = recorded(recorded(kExportSeed).empty() ? "seed" : kExportSeed);
  ExportedTensors tensors{.type = request.type.value_or(record.export_type),
                          .seed = std::strtoull(seed.c_str(), nullptr, 10),
                          .max_shard_bytes = request.max_shard_bytes};
  tensors.stored_names = read_stored_names(folder);
  if (!request.type && fs::exists(folder / kOtherTypesFile)) {
    const Json types = Json::read(folder / kOtherTypesFile);
    for (const std::string& name : types.keys())
      tensors.other_types[name] = dtype_of_stored(types[name].text()).value_or(tensors.type);
  }
  const auto write = [&](const std::vector<TensorInfo>& all, const TensorSource& values) {
    tensors.model = without_adapters(all);
    std::ranges::sort(tensors.unused, {}, [](const ShardTensor& tensor) { return tensor.stored->name; });
    export_model(files_, request.out, tensors, *with_adapters_merged(values, all, lora(), config_));
  };
  const CheckpointSource trained(checkpoint_, Field::kWeight);
  if (!record.without_base) {
    std::optional<SafetensorsReader> unused;
    if (fs::exists(folder / kUnusedFile)) {
      for (const StoredTensor& tensor : unused.emplace(folder / kUnusedFile).tensors())
        tensors.unused.push_back({&*unused, &tensor});
    }
    return write(checkpoint_.manifest().tensors, trained);
  }

  const AdapterBase named = recorded_base(record);
  Settings settings = recorded_lora_settings(record.settings);
  settings.seed = tensors.seed;
  settings.from_scratch = named.name.empty() && request.base.empty();
  if (settings.from_scratch) {
    settings.model = fs::absolute(folder);
  } else {
    name_base(settings, named, request, checkpoint_.folder());
  }
  const ReopenedBase base(settings, record.settings, request.notify);
  base.require(named, checkpoint_.folder());
  check_apart(base.model.files().location(), request.out);
  if (base.weights.files) tensors.unused = base.weights.files->unused();
  write(base.tensors, *over_base(trained, *base.weights.source, lora()));
}

void merge_adapter(const fs::path& folder, const ModelExport& request) {
  const AdapterBase named = base_named_by(folder);
  Identity flags = {{"base-dtype", named.codes}, {"precision", named.precision}};
  std::erase_if(flags, [](const auto& flag) { return flag.second.empty(); });
  Settings settings = recorded_lora_settings(flags);
  settings.init_from = folder;
  name_base(settings, named, request, folder);
  check_model_destination(request.out);
  const ReopenedBase base(settings, {}, request.notify);
  base.require(named, folder);
  const PeftAdapter adapter(folder, base.model.config());
  adapter.require_fit(base.tensors, *base.weights.source);
  const Lora lora = base.model.lora(base.settings);
  ExportedTensors tensors =
      tensors_to_export(base.tensors, base.weights, base.weights.files->unused(), request.type, 0);
  tensors.max_shard_bytes = request.max_shard_bytes;
  const std::unique_ptr<TensorSource> values = adapter.over(*base.weights.source, lora.tokens);
  export_model(with_tokenizer_of(folder, base.model.files()), request.out, tensors,
               *with_adapters_merged(*values, base.tensors, lora, base.model.config()));
}

}  // namespace spillway

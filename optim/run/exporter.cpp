#include "optim/run/exporter.h"

#include <algorithm>
#include <cerrno>
#include <nlohmann/json.hpp>
#include <system_error>
#include <utility>

#include "chunks/checkpoint/series.h"
#include "models/adapters/merge.h"
#include "models/hf/destination.h"
#include "optim/run/base_model.h"
#include "runtime/io/safetensors_writer.h"
#include "runtime/ranks/together.h"

namespace spillway {
namespace {

namespace fs = std::filesystem;

constexpr const char* kMergeLater = "`spillway export` merges the adapter into its base later";

bool is_lack_of_room(const Error& error) {
  return std::ranges::any_of(std::array{ENOSPC, EDQUOT, EFBIG}, [&](int code) {
    return std::string_view(error.what()).find(std::generic_category().message(code)) != std::string_view::npos;
  });
}

RankState only_adapter(RankState state, const Lora& lora) {
  RankState own{.tensors = std::move(state.tensors)};
  std::erase_if(own.tensors, [&](const TensorInfo& tensor) { return !lora.owns(tensor.name); });
  std::vector<size_t> places;
  for (size_t index = 0; index < state.pieces.size(); ++index) {
    if (!lora.owns(state.pieces[index].tensor)) continue;
    own.pieces.push_back(state.pieces[index]);
    places.push_back(index);
  }
  own.read = [read = std::move(state.read), places](size_t piece, int64_t first, std::span<float> out) {
    read(places[piece], first, out);
  };
  return own;
}

void write_excerpt(const fs::path& file, const BaseExcerpt& excerpt) {
  std::vector<StoredTensor> stored;
  for (const auto& [name, values] : excerpt)
    stored.push_back({name, stored_name_of(DType::kFp32), {std::ssize(values)}});
  if (stored.empty()) return;
  SafetensorsWriter writer(file, stored);
  for (const auto& [name, values] : excerpt) writer.write(name, 0, values);
  writer.finish();
}

}  // namespace

ExportedTensors tensors_to_export(const std::vector<TensorInfo>& all, const SourceModel::Weights& weights,
                                  std::vector<ShardTensor> unused, std::optional<DType> type, uint64_t seed) {
  ExportedTensors tensors{.model = without_adapters(all),
                          .type = type.value_or(weights.stored_type),
                          .unused = std::move(unused),
                          .seed = seed};
  if (weights.files) tensors.stored_names = weights.files->stored_names();
  if (type || !weights.files) return tensors;
  for (const TensorInfo& tensor : tensors.model) tensors.other_types[tensor.name] = weights.type_of(tensor.name);
  for (const ShardTensor& tensor : tensors.unused) {
    tensors.other_types[tensor.stored->name] = dtype_of_stored(tensor.stored->type).value_or(tensors.type);
  }
  std::erase_if(tensors.other_types, [&](const auto& entry) { return entry.second == tensors.type; });
  return tensors;
}

Exporter::Exporter(const Blueprint& blueprint, const SourceModel::Weights& weights)
    : blueprint_(blueprint),
      weights_(weights),
      lora_(blueprint.model().lora(blueprint.options())),
      stored_(blueprint.step().graph(), weights, nullptr),
      base_(base_of(blueprint.model(), blueprint.options(), weights)),
      excerpt_(base_excerpt(blueprint.step().graph().tensors(), *weights.source, lora_, blueprint.config().names)) {}

// Otherwise the session has the base, and what happens to the model's files does not matter.
bool Exporter::merges_from_source() const { return lora_.rank > 0 && (!weights_.files || weights_.quantised); }

void Exporter::hold(const fs::path& checkpoint) {
  const Settings& options = blueprint_.options();
  if ((options.no_save && !options.open_ended) || options.no_merge || merges_from_source()) return;
  if (lora_.rank > 0 && std::exchange(holds_base_, true)) return;
  fail_together(blueprint_.world(), [&] {
    if (lora_.rank == 0) {
      const auto start = checkpoint.empty() ? nullptr : std::make_shared<CheckpointReader>(checkpoint, kWeightsOnly);
      stored_ = StoredTensors(blueprint_.step().graph(), weights_, start);
    }
    if (blueprint_.world().rank() != 0 || stored_.bytes() == 0) return;
    const auto warn = [&](const Error& error) {
      blueprint_.notify()(fmt::format(
          "warning: exports will read the model's weight files again, so do not write to them: {}", error.what()));
    };
    try {
      std::error_code error;
      const fs::path folder = fs::is_directory(options.out, error) ? options.out : fs::temp_directory_path(error);
      require_free_disk(folder, 2 * stored_.bytes(), "a copy of the frozen and unused tensors, and room beside it,");
      stored_.copy_to_disk_of(folder);
    } catch (const Refusal& refusal) {
      warn(refusal);
    } catch (const Error& error) {
      if (!is_lack_of_room(error)) throw;
      warn(error);
    }
  });
}

ExportedTensors Exporter::exported_tensors() const {
  const Settings& options = blueprint_.options();
  return tensors_to_export(blueprint_.step().graph().tensors(), weights_, stored_.unused(), options.export_dtype,
                           options.seed);
}

int64_t Exporter::bytes(const ExportFolders& folders) const {
  int64_t bytes = 0;
  if (!folders.model.empty() && !folders.model_is_optional)
    bytes = exported_tensors().bytes() + blueprint_.model().files().bytes();
  if (folders.adapter.empty()) return bytes;
  for (const TensorInfo& tensor : blueprint_.step().graph().tensors()) {
    if (lora_.owns(tensor.name)) bytes += element_count(tensor.shape) * size_of(DType::kFp32);
  }
  return bytes;
}

int64_t Exporter::checkpoint_bytes() const {
  return (lora_.rank > 0 ? 0 : stored_.wider_bytes() + stored_.unused_bytes()) + blueprint_.model().files().bytes();
}

bool Exporter::has_room(const ExportFolders& folders, std::string_view otherwise) const try {
  check_export(blueprint_.model().files(), folders.model, exported_tensors());
  return true;
} catch (const Refusal& refusal) {
  if (!folders.model_is_optional) throw;
  // Whatever else is wrong with the folder is still refused.
  check_apart(blueprint_.model().files().location(), folders.model);
  check_model_destination(folders.model);
  blueprint_.notify()(fmt::format("warning: {}: {}. {}", otherwise, refusal.what(), kMergeLater));
  return false;
}

void Exporter::check(const ExportFolders& folders) const {
  if (lora_.rank > 0 && !folders.adapter.empty())
    check_adapter_export(blueprint_.model().files(), folders.adapter, lora_);
  if (!folders.model.empty()) has_room(folders, "as things are, this run will leave out the merged model");
}

bool Exporter::write(Session& session, const ExportFolders& folders) const {
  const ModelFiles& files = blueprint_.model().files();
  const std::vector<TensorInfo> tensors = blueprint_.step().graph().tensors();
  bool written = false;
  read_on_first_rank(blueprint_.world(), session.state(), Field::kWeight, [&](const TensorSource& in_session) {
    if (lora_.rank > 0 && !folders.adapter.empty()) {
      export_adapter(files, folders.adapter, {blueprint_.config(), lora_, tensors, in_session, base_, excerpt_});
      blueprint_.notify()(fmt::format("Wrote {}.", folders.adapter.string()));
    }
    constexpr std::string_view kLeftOutMerge = "the merged model is left out";
    if (folders.model.empty() || (folders.model_is_optional && !has_room(folders, kLeftOutMerge))) return;
    const std::unique_ptr<TensorSource> stored = stored_.over(in_session);
    const std::unique_ptr<TensorSource> trained =
        over_base(in_session, merges_from_source() ? *weights_.source : *stored, lora_);
    try {
      export_model(files, folders.model, exported_tensors(),
                   *with_adapters_merged(*trained, tensors, lora_, blueprint_.config()));
    } catch (const Error& error) {
      if (!folders.model_is_optional || !is_lack_of_room(error)) throw;
      return blueprint_.notify()(fmt::format("warning: {}: {}. {}", kLeftOutMerge, error.what(), kMergeLater));
    }
    written = true;
    blueprint_.notify()(fmt::format("Wrote {}.", folders.model.string()));
  });
  return written;
}

RankState Exporter::with_stored(RankState state) const {
  if (lora_.rank > 0) return only_adapter(std::move(state), lora_);
  return stored_.in_checkpoint(std::move(state), blueprint_.world().rank() == 0);
}

void Exporter::describe(RunRecord& record) const {
  const Settings& options = blueprint_.options();
  record.export_type = options.export_dtype.value_or(weights_.stored_type);
  record.settings.insert(weights_.identity.begin(), weights_.identity.end());
  record.settings[kExportSeed] = std::to_string(options.seed);
  record.settings[kSourceFolder] = blueprint_.model().files().location();
  if (lora_.rank > 0) record_base(record, base_);
}

void Exporter::add_model_files(const fs::path& checkpoint) const {
  const fs::path folder = checkpoint / kModelFolder;
  blueprint_.model().files().write_to(folder);
  const ExportedTensors exported = exported_tensors();
  write_stored_names(folder, exported.stored_names);
  nlohmann::json types;
  for (const auto& [name, type] : exported.other_types) types[name] = stored_name_of(type);
  if (!types.empty()) write_text(folder / kOtherTypesFile, types.dump(2) + "\n");
  if (lora_.rank > 0) return write_excerpt(folder / kExcerptFile, excerpt_);

  std::vector<StoredTensor> unused;
  for (const ShardTensor& tensor : stored_.unused()) unused.push_back(*tensor.stored);
  if (unused.empty()) return;
  SafetensorsWriter writer(folder / kUnusedFile, unused, {{"format", "pt"}});
  for (const ShardTensor& tensor : stored_.unused()) writer.copy(*tensor.file, *tensor.stored);
  writer.finish();
}

}  // namespace spillway

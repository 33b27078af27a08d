#include <algorithm>
#include <cmath>

#include "chunks/checkpoint/reader.h"
#include "chunks/checkpoint/series.h"
#include "models/adapters/peft_adapter.h"
#include "models/hf/config.h"
#include "models/hf/shards.h"
#include "optim/session/blueprint.h"
#include "runtime/base/printable.h"
#include "runtime/base/table.h"
#include "runtime/base/units.h"
#include "tools/cli/commands.h"
#include "tools/cli/flags.h"

namespace spillway {
namespace {

namespace fs = std::filesystem;

struct Request {
  bool tensors = false;
  bool verify = false;
};

std::string tensor_table(const Manifest& manifest) {
  std::map<std::string, std::array<std::string, kSavedFields.size()>> types;
  std::map<std::string, int> pieces;
  for (const SavedPiece& saved : manifest.pieces) {
    types[saved.held.tensor][static_cast<int>(saved.held.field)] = name_of(saved.held.type);
    pieces[saved.held.tensor] += saved.held.field == Field::kWeight ? 1 : 0;
  }
  std::vector<Cells> rows = {{"tensor", "shape", "weight", "exp_avg", "exp_avg_sq", "pieces"}};
  for (const auto& [name, shape] : manifest.tensors) {
    const auto& [weight, first, second] = types[name];
    rows.push_back({printable(name), format_shape(shape), weight, first, second, std::to_string(pieces[name])});
  }
  return format_table(rows, 5);
}

std::string record_table(const RunRecord& record) {
  std::vector<Cells> rows;
  for (const auto& [name, value] : record.progress) rows.push_back({printable(name), fmt::format("{}", value)});
  for (const auto& [name, value] : record.settings) rows.push_back({"--" + printable(name), printable(value)});
  return format_table(rows, 2);
}

void inspect_checkpoint(const fs::path& folder, const Request& request, bool with_record) {
  const CheckpointReader checkpoint(folder);
  if (request.verify) checkpoint.verify();
  const Manifest& manifest = checkpoint.manifest();
  int64_t parameters = 0;
  int64_t bytes = 0;
  bool has_moments = false;
  for (const TensorInfo& tensor : manifest.tensors) {
    parameters += element_count(tensor.shape);
    has_moments |= checkpoint.has(Field::kFirstMoment, tensor.name);
  }
  for (const SavedFile& file : manifest.files) bytes += file.bytes;
  fmt::print("{}: step {}, {}{} parameters in {} tensors, {} moments, {}; {}\n", printable(folder.string()),
             manifest.record.step, manifest.record.without_base ? "an adapter of " : "", with_commas(parameters),
             manifest.tensors.size(), has_moments ? "with" : "without", format_bytes(bytes),
             request.verify ? "every byte verifies" : "complete (--verify reads every byte)");
  if (with_record) fmt::print("{}", record_table(manifest.record));
  if (request.tensors) fmt::print("\n{}", tensor_table(manifest));
}

void inspect_series(const CheckpointSeries& series, const Request& request) {
  const std::vector<int64_t> steps = series.steps();
  int damaged = 0;
  for (const int64_t step : steps) {
    try {
      inspect_checkpoint(series.path_of(step), request, false);
    } catch (const DamagedCheckpoint& damage) {
      fmt::print("{}: damaged: {}\n", printable(series.path_of(step).string()), printable(damage.what()));
      ++damaged;
    }
  }
  if (damaged > 0) refuse("{} of {} checkpoints did not verify; a resume passes over those", damaged, steps.size());
}

// A model folder has no checksums. What can be known is that training would accept it, and that its values are finite.
void verify_model(const fs::path& folder, const Notify& notify) {
  const Blueprint blueprint({.model = fs::absolute(folder).string(), .device = DeviceKind::kCpu},
                            Blueprint::Purpose::kPlan, notify);
  blueprint.open_weights();
}

void inspect_model(const fs::path& folder, const Request& request, const Notify& notify) {
  const Json config = read_config_file(folder);
  const Shards shards(folder, config);
  if (request.verify) verify_model(folder, notify);
  std::vector<Cells> rows = {{"tensor", "shape", "type", "file"}};
  int64_t elements = 0;
  int64_t bytes = 0;
  for (const auto& [file, stored] : shards.tensors()) {
    elements += element_count(stored->shape);
    bytes += stored->bytes;
    rows.push_back({printable(stored->name), format_shape(stored->shape), printable(stored->type),
                    printable(file->path().filename().string())});
  }
  fmt::print("{}: a {} model, {} elements in {} tensors, {}{}\n", printable(folder.string()),
             printable(config["model_type"].text()), with_commas(elements), rows.size() - 1, format_bytes(bytes),
             request.verify ? "; it can be trained, and every weight is finite" : "");
  if (request.tensors) fmt::print("\n{}", format_table(rows, 4));
}

void inspect_adapter(const fs::path& folder, const Request& request) {
  const AdapterBase base = base_named_by(folder);
  const SafetensorsReader file(folder / kAdapterWeightsFile);
  std::vector<Cells> rows = {{"tensor", "shape", "type"}};
  int64_t elements = 0;
  for (const StoredTensor& tensor : file.tensors()) {
    elements += element_count(tensor.shape);
    rows.push_back({printable(tensor.name), format_shape(tensor.shape), printable(tensor.type)});
    if (request.verify && !std::ranges::all_of(file.read_all(tensor.name), [](float x) { return std::isfinite(x); }))
      refuse("{}: tensor {} is not finite", file.path().string(), tensor.name);
  }
  fmt::print("{}: a LoRA adapter for {}, {} elements in {} tensors{}\n", printable(folder.string()),
             base.name.empty() ? "a base without a name" : printable(base.name), with_commas(elements), rows.size() - 1,
             request.verify ? "; every weight is finite" : "");
  if (request.tensors) fmt::print("\n{}", format_table(rows, 3));
}

}  // namespace

void inspect_command(Arguments arguments, const Notify& notify) {
  Flags flags("inspect",
              "Lists and verifies a model folder, an adapter, a checkpoint, or all the checkpoints of a run.");
  fs::path folder;
  Request request;
  flags.add(option::text("folder", "FOLDER", folder, "A model, an adapter, a checkpoint or a run"));
  flags.add(option::toggle("--tensors", request.tensors, "List every tensor"));
  flags.add(option::toggle("--verify", request.verify, "Read every byte"));
  if (!flags.parse(arguments)) return;
  if (folder.empty()) refuse("name a folder: `spillway inspect run`");

  if (fs::exists(folder / kConfigFile)) return inspect_model(folder, request, notify);
  if (is_peft_adapter(folder)) return inspect_adapter(folder, request);
  const fs::path newest = find_checkpoint(folder);
  if (newest == folder) return inspect_checkpoint(folder, request, true);
  inspect_series(CheckpointSeries(newest.parent_path()), request);
}

}  // namespace spillway

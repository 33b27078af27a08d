#include "chunks/checkpoint/reader.h"
#include "chunks/checkpoint/series.h"
#include "models/adapters/lora.h"
#include "models/adapters/peft.h"
#include "models/hf/config.h"
#include "models/hf/export.h"
#include "optim/run/exporter.h"
#include "tools/cli/commands.h"
#include "tools/cli/flags.h"

namespace spillway {

void export_command(Arguments arguments, const Notify& notify) {
  Flags flags("export", "Turns a checkpoint into a Hugging Face folder, with no GPU and little memory.");
  std::filesystem::path from;
  std::filesystem::path out;
  std::optional<DType> type;
  std::optional<int64_t> shard_bytes;
  bool only_adapter = false;
  bool overwrite = false;
  flags.add(option::text("checkpoint", "FOLDER", from, "A checkpoint, or a run's folder for its newest"));
  flags.add(option::text("--out", "FOLDER", out, "Where the model goes"));
  flags.add(option::dtype("--export-dtype", type, "Of the model (as the run would export it); fp32 is exact"));
  flags.add(option::size("--max-shard-size", shard_bytes, "Of each safetensors file (5GB)"));
  flags.add(
      option::toggle("--adapter", only_adapter, "Of a LoRA run, write the PEFT adapter and not the merged model"));
  flags.add(option::toggle("--overwrite", overwrite, "Replace a model or adapter that is in --out"));
  if (!flags.parse(arguments)) return;
  if (from.empty() || out.empty()) refuse("name a checkpoint and a folder: `spillway export run --out model`");
  if (only_adapter && (type || shard_bytes))
    refuse("--adapter writes one fp32 file; leave out --export-dtype and --max-shard-size");
  // It could be the model that the run started from, which a checkpoint does not name.
  std::error_code absent;
  if (!overwrite && std::filesystem::exists(out / (only_adapter ? kAdapterConfigFile : kConfigFile), absent)) {
    refuse("--out {} holds {} already; choose another folder, or give --overwrite", out.string(),
           only_adapter ? "an adapter" : "a model");
  }

  const CheckpointReader checkpoint(find_checkpoint(from), kWeightsOnly);
  const std::vector<TensorInfo>& tensors = checkpoint.manifest().tensors;
  const CheckpointSource trained(checkpoint, Field::kWeight);
  const auto& settings = checkpoint.record().settings;
  const bool adapted = settings.contains("lora-base");
  const double alpha = adapted ? std::stod(settings.at("lora-alpha")) : 0;
  if (only_adapter && !adapted) {
    refuse("{} was trained without --lora-rank, so it has no adapter; leave out --adapter",
           checkpoint.folder().string());
  }
  if (only_adapter) {
    export_adapter(out, tensors, trained, alpha, settings.at("lora-base"));
  } else {
    export_model(checkpoint.folder() / kModelFilesFolder, out, without_adapters(tensors),
                 *with_adapters_merged(trained, tensors, alpha), type.value_or(checkpoint.record().export_type),
                 shard_bytes.value_or(kDefaultShardBytes));
  }
  notify(fmt::format("Wrote {} from {}.", out.string(), checkpoint.folder().string()));
}

}  // namespace spillway

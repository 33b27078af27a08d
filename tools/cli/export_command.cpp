#include "chunks/checkpoint/series.h"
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
  std::error_code absent;
  if (!overwrite && std::filesystem::exists(out / (only_adapter ? kAdapterConfigFile : kConfigFile), absent)) {
    refuse("--out {} holds {} already; choose another folder, or give --overwrite", out.string(),
           only_adapter ? "an adapter" : "a model");
  }

  const std::filesystem::path checkpoint = find_checkpoint(from);
  const CheckpointExporter exporter(checkpoint);
  if (only_adapter && !exporter.has_adapter()) {
    refuse("{} was trained without --lora-rank, so it has no adapter; leave out --adapter", checkpoint.string());
  }
  if (only_adapter) {
    exporter.write_adapter(out);
  } else {
    exporter.write_model(out, type, shard_bytes.value_or(kDefaultShardBytes));
  }
  notify(fmt::format("Wrote {} from {}.", out.string(), checkpoint.string()));
}

}  // namespace spillway

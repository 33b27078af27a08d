#include "chunks/checkpoint/series.h"
#include "models/adapters/peft_adapter.h"
#include "optim/run/later_export.h"
#include "optim/run/run_folder.h"
#include "tools/cli/commands.h"
#include "tools/cli/flags.h"

namespace spillway {

void export_command(Arguments arguments, const Notify& notify) {
  Flags flags("export", "Turns a checkpoint or an adapter into a Hugging Face folder, with no GPU and little memory.");
  std::filesystem::path from;
  std::filesystem::path out;
  std::string base;
  std::optional<DType> type;
  std::optional<int64_t> shard_bytes;
  bool only_adapter = false;
  bool overwrite = false;
  flags.add(
      option::text("checkpoint", "FOLDER", from, "A checkpoint, a run's folder for its newest, or a PEFT adapter"));
  flags.add(option::text("--model", "FOLDER|NAME", base, "The base to merge an adapter into (the one that it names)"));
  flags.add(option::text("--out", "FOLDER", out, "Where the model goes"));
  flags.add(option::dtype("--export-dtype", type, "Of the model (as the run would export it); fp32 is exact"));
  flags.add(option::size("--max-shard-size", shard_bytes, "Of each safetensors file (5GB)"));
  flags.add(
      option::toggle("--adapter", only_adapter, "Of a LoRA run, write the PEFT adapter and not the merged model"));
  flags.add(option::toggle("--overwrite", overwrite, "Replace a model or adapter that is in --out"));
  if (!flags.parse(arguments)) return;
  if (from.empty() || out.empty()) refuse("name a checkpoint and a folder: `spillway export run --out model`");
  if (only_adapter && (type || shard_bytes || !base.empty()))
    refuse("--adapter writes one fp32 file; leave out --model, --export-dtype and --max-shard-size");
  std::error_code absent;
  if (!overwrite && std::filesystem::exists(out / (only_adapter ? kAdapterConfigFile : kConfigFile), absent)) {
    refuse("--out {} holds {} already; choose another folder, or give --overwrite", out.string(),
           only_adapter ? "an adapter" : "a model");
  }

  const ModelExport request{out, type, shard_bytes.value_or(kDefaultShardBytes), base, notify};
  if (const RunFolder run(from, false); run.adapter_is_newest()) from = run.adapter();
  if (is_peft_adapter(from)) {
    if (only_adapter) refuse("{} is an adapter already; leave out --adapter to merge it", from.string());
    merge_adapter(from, request);
    return notify(fmt::format("Wrote {} from {}.", out.string(), from.string()));
  }
  const std::filesystem::path checkpoint = find_checkpoint(from);
  const CheckpointExporter exporter(checkpoint);
  if (only_adapter && !exporter.has_adapter()) {
    refuse("{} was trained without --lora-rank, so it has no adapter; leave out --adapter", checkpoint.string());
  }
  if (only_adapter) {
    exporter.write_adapter(out);
  } else {
    exporter.write_model(request);
  }
  notify(fmt::format("Wrote {} from {}.", out.string(), checkpoint.string()));
}

}  // namespace spillway

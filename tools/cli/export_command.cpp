#include "chunks/checkpoint/reader.h"
#include "chunks/checkpoint/series.h"
#include "models/hf/export.h"
#include "tools/cli/commands.h"
#include "tools/cli/run_flags.h"
#include "tools/train/checkpointing.h"

namespace spillway {

void export_command(Arguments arguments, const Notify& notify) {
  Flags flags("export", "Turns a checkpoint into a Hugging Face folder, with no GPU and little memory.");
  std::filesystem::path from;
  std::filesystem::path out;
  std::optional<DType> type;
  std::optional<int64_t> shard_bytes;
  flags.text("checkpoint", "FOLDER", from, "A checkpoint, or a run's folder for its newest");
  flags.text("--out", "FOLDER", out, "Where the model goes");
  add_dtype_flag(flags, "--export-dtype", type, "Of the model (as the run would export it); fp32 is exact");
  flags.size("--max-shard-size", shard_bytes, "Of each safetensors file (5GB)");
  if (!flags.parse(arguments)) return;
  if (from.empty() || out.empty()) refuse("name a checkpoint and a folder: `spillway export run --out model`");

  const CheckpointReader checkpoint(find_checkpoint(from), kWeightsOnly);
  export_model(checkpoint.folder() / kModelFilesFolder, out, checkpoint.manifest().tensors,
               CheckpointSource(checkpoint, Field::kWeight), type.value_or(checkpoint.record().export_type),
               shard_bytes.value_or(kDefaultShardBytes));
  notify(fmt::format("Wrote {} from {}.", out.string(), checkpoint.folder().string()));
}

}  // namespace spillway

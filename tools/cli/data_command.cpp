#include "models/hf/config.h"
#include "optim/data/hub.h"
#include "optim/data/preview.h"
#include "optim/session/settings.h"
#include "tools/cli/commands.h"
#include "tools/cli/flags.h"

namespace spillway {

void data_command(Arguments arguments, const Notify& notify) {
  Flags flags("data",
              "Shows rows as training sees them, with their targets marked, and counts what is cut or dropped.");
  std::string model;
  DataOptions options;
  std::optional<int64_t> seq_len;
  bool no_pack = false;
  int64_t rows = 3;
  std::filesystem::path out;
  flags.add(option::text("--model", "FOLDER|NAME", model, "The model whose tokenizer and chat template to use"));
  flags.add(option::text("--data", "FILE", options.file, "JSONL, plain text, or a token file"));
  flags.add(
      option::integer("--seq-len", seq_len, 2, 1 << 24, "Tokens a sequence (2048, or the model's limit if less)"));
  flags.add(option::toggle("--no-pack", no_pack, "Count one row a sequence"));
  flags.add(option::integer("--rows", rows, 0, INT32_MAX, "Rows to show (3)"));
  flags.add(
      option::text("--out", "FILE", out, "Also write a token file, which --data takes later without a tokenizer"));
  if (!flags.parse(arguments)) return;
  if (model.empty() || options.file.empty()) refuse("--model and --data are needed");
  options.model_folder = resolve_model(model, "", false, notify).folder;
  const ModelConfig config = read_model_config(options.model_folder);
  options.vocabulary = config.vocabulary;
  options.seq_len = seq_len.value_or(std::min(kDefaultSequenceLength, config.max_positions));
  config.check_sequence_length(options.seq_len);
  options.pack = !no_pack;
  options.causal = !config.masked_lm;
  fmt::print("{}", preview_data(options, rows, notify));
  if (!out.empty()) write_token_file(options, out, notify);
}

}  // namespace spillway

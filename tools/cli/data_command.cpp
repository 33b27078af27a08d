#include <set>

#include "optim/data/preview.h"
#include "optim/run/run_data.h"
#include "optim/session/setting_table.h"
#include "tools/cli/commands.h"
#include "tools/cli/flags.h"

namespace spillway {

void data_command(Arguments arguments, const Notify& notify) {
  Flags flags("data",
              "Shows rows as training sees them, with their targets marked, and counts what is cut or dropped.");
  Settings settings;
  const std::set<std::string> shared = {"model", "revision", "data", "chat-template", "seq-len", "no-pack", "loss"};
  for (const Setting& setting : setting_table(settings)) {
    if (shared.contains(setting.key())) flags.add(setting.option);
  }
  int64_t rows = 3;
  std::filesystem::path out;
  flags.add(option::integer("--rows", rows, 0, INT32_MAX, "Rows to show (3)"));
  flags.add(
      option::text("--out", "FILE", out, "Also write a token file, which --data takes later without a tokenizer"));
  if (!flags.parse(arguments)) return;
  if (settings.model.empty() || settings.data.empty()) refuse("--model and --data are needed");
  if (!out.empty()) check_token_file_name(out);

  const SourceModel model(settings, false, notify);
  DataOptions options = data_options(settings, model);
  const Notify as_given = [&](const std::string& line) { notify(model.as_given(line)); };
  try {
    const data::Corpus corpus(options, as_given);
    fill_in_lengths(settings, model.config(), corpus.longest_row_within(model.config().max_positions));
    options.seq_len = *settings.seq_len;
    fmt::print("{}", preview_data(Dataset::open(corpus, options, as_given), options, rows, as_given));
    if (!out.empty()) write_token_file(corpus, options, out);
  } catch (const Refusal& refusal) {
    throw Refusal(model.as_given(refusal.what()));
  }
}

}  // namespace spillway

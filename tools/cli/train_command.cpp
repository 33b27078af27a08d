#include <csignal>

#include "tools/cli/commands.h"
#include "tools/cli/flags.h"
#include "tools/cli/own_ranks.h"
#include "tools/track/tracked_training.h"

namespace spillway {

void train_command(Arguments arguments, const Notify& notify) {
  Flags flags("train", "Trains a model and exports it. Defaults are in brackets.");
  Settings options;
  flags.add(options);
  if (!flags.parse(arguments)) return;
  std::signal(SIGPIPE, SIG_IGN);  // Ctrl-C also ends a `| tee`, and the run must still get to save.
  const OwnRanks ranks(options, notify);
  train_tracked(options, *ranks.world, ranks.notify);
}

}  // namespace spillway

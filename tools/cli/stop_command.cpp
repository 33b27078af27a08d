#include "optim/run/run_lock.h"
#include "tools/cli/commands.h"
#include "tools/cli/flags.h"

namespace spillway {

void stop_command(Arguments arguments, const Notify& notify) {
  Flags flags("stop", "Makes one run save and stop, on all its ranks, and waits until it has.");
  std::filesystem::path folder;
  flags.add(option::text("run", "FOLDER", folder, "The run's --out"));
  if (!flags.parse(arguments)) return;
  if (folder.empty()) refuse("name the run's folder: `spillway stop run`");
  stop_run(folder, notify);
}

}  // namespace spillway

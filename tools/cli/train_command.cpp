#include <csignal>

#include "runtime/ranks/launch/launch.h"
#include "tools/cli/commands.h"
#include "tools/cli/flags.h"
#include "tools/track/tracked_training.h"

namespace spillway {

void train_command(Arguments arguments, const Notify& notify) {
  Flags flags("train", "Trains a model and exports it. Defaults are in brackets.");
  Settings options;
  flags.add(options);
  if (!flags.parse(arguments)) return;
  std::signal(SIGPIPE, SIG_IGN);  // Ctrl-C also ends a `| tee`, and the run must still get to save.
  if (options.nproc) launch_ranks(*options.nproc);
  const std::unique_ptr<World> world = join_world({options.timeout, notify, options.device != DeviceKind::kCpu,
                                                   [](const std::string& reason) { report_exit(1, reason); }});
  train_tracked(
      options, *world, world->rank() == 0 ? notify : [](const std::string&) {});
}

}  // namespace spillway

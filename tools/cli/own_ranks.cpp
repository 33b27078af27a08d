#include "tools/cli/own_ranks.h"

#include "runtime/ranks/launch/launch.h"

namespace spillway {

OwnRanks::OwnRanks(const Settings& options, const Notify& on_any_rank) {
  if (options.nproc) launch_ranks(*options.nproc);
  world = join_world({options.timeout, on_any_rank, options.device != DeviceKind::kCpu,
                      [](const std::string& reason) { report_exit(1, reason); }});
  notify = world->rank() == 0 ? on_any_rank : [](const std::string&) {};
}

}  // namespace spillway

#pragma once

#include "optim/run/run_data.h"
#include "optim/session/blueprint.h"

namespace spillway {

// A blueprint that follows from the data as well as from the flags.
struct PreparedRun {
  PreparedRun(Settings given, Blueprint::Purpose purpose, const Notify& notify, World* world = nullptr,
              const Identity& earlier = {});

  Settings settings;  // With what the data decides.
  std::shared_ptr<SourceModel> model;
  std::optional<RunData> data;  // A plan may have none.
  std::unique_ptr<Blueprint> blueprint;
};

}  // namespace spillway

#include "optim/run/prepared_run.h"

namespace spillway {

PreparedRun::PreparedRun(Settings settings, Blueprint::Purpose purpose, const Notify& notify, World* world) {
  const bool runs = purpose == Blueprint::Purpose::kRun;
  std::shared_ptr<SourceModel> model;
  const std::unique_ptr<World> alone = make_lone_world();
  fail_together(world != nullptr ? *world : *alone, [&] {
    model = std::make_shared<SourceModel>(settings, runs, notify);
    if (!runs && settings.data.empty()) return;
    model->set_chat_tokens(data.emplace(open_run_data(settings, *model, notify)).chat_tokens);
  });
  blueprint = std::make_unique<Blueprint>(std::move(settings), purpose, notify, world, std::move(model));
}

}  // namespace spillway

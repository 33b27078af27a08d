#include "optim/run/prepared_run.h"

#include <algorithm>

namespace spillway {
namespace {

void complete_loss(Settings& settings, const ModelConfig& config) {
  if (settings.loss != LossKind::kDpo) {
    if (settings.dpo_beta) refuse("--dpo-beta needs --loss dpo");
    return;
  }
  if (settings.random_data) refuse("--loss dpo needs pairs from --data, and --random-data has none");
  if (config.masked_lm)
    refuse("--loss dpo needs a model that predicts the next token, and {} is a masked one", config.architecture);
  settings.dpo_beta = settings.dpo_beta.value_or(0.1);
}

}  // namespace

PreparedRun::PreparedRun(Settings settings, Blueprint::Purpose purpose, const Notify& notify, World* world) {
  const bool runs = purpose == Blueprint::Purpose::kRun;
  std::shared_ptr<SourceModel> model;
  const std::unique_ptr<World> alone = make_lone_world();
  fail_together(world != nullptr ? *world : *alone, [&] {
    model = std::make_shared<SourceModel>(settings, runs, notify);
    complete_loss(settings, model->config());
    if (!runs && settings.data.empty()) return;
    model->set_chat_tokens(data.emplace(open_run_data(settings, *model, notify)).chat_tokens);
  });
  blueprint = std::make_unique<Blueprint>(std::move(settings), purpose, notify, world, std::move(model));
}

}  // namespace spillway

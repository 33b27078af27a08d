#include "optim/run/prepared_run.h"

#include <algorithm>

#include "optim/session/mesh_shape.h"

namespace spillway {
namespace {

void complete_loss(Settings& settings) {
  if (settings.loss != LossKind::kDpo) {
    if (settings.dpo_beta) refuse("--dpo-beta needs --loss dpo");
    return;
  }
  settings.dpo_beta = settings.dpo_beta.value_or(0.1);
}

// A few short rows should not be planned as a full batch of full sequences. The planned length shapes some sums, so
// under --deterministic it stays what the flags say, and the rows for evaluation change no bit.
StepSize step_size_of(const Settings& settings, const std::optional<RunData>& data) {
  constexpr int64_t kTokens = 128;
  const int64_t length = settings.seq_len.value_or(0);
  StepSize size{settings.batch.value_or(0), settings.loss == LossKind::kDpo ? 2 * length : length, length};
  if (!data) return size;
  size.sequences = static_cast<int>(std::min<int64_t>(size.sequences, data->training.sequences()));
  const DataStats& stats = data->training.stats();
  size.mix = {static_cast<double>(stats.targets) / static_cast<double>(stats.tokens), data->training.typical_row()};
  if (settings.deterministic) return size;
  const auto most = [&](int64_t (Dataset::*tokens)() const) {
    return round_up(std::max((data->training.*tokens)(), data->evaluation ? (*data->evaluation.*tokens)() : 0),
                    kTokens);
  };
  return {size.sequences, std::min(size.sequence_tokens, most(&Dataset::longest_sequence)),
          std::min(length, most(&Dataset::longest_row)), size.mix};
}

}  // namespace

PreparedRun::PreparedRun(Settings given, Blueprint::Purpose purpose, const Notify& notify, World* world,
                         const Identity& earlier)
    : settings(std::move(given)) {
  const bool runs = purpose == Blueprint::Purpose::kRun;
  const std::unique_ptr<World> alone = make_lone_world();
  World& ranks = world != nullptr ? *world : *alone;
  shape_of(settings, settings.nproc.value_or(ranks.size()));  // Refuses before a model is fetched.
  fail_together(ranks, [&] {
    complete_loss(settings);
    model = std::make_shared<SourceModel>(settings, runs, notify, earlier);
    const Notify as_given = [source = model, notify](const std::string& line) { notify(source->as_given(line)); };
    try {
      if (runs || !settings.data.empty())
        model->set_chat_tokens(data.emplace(open_run_data(settings, *model, as_given)).chat_tokens);
    } catch (const Refusal& refusal) {
      if (runs) throw Refusal(model->as_given(refusal.what()));
      // A plan is often made on a machine that has only the config.
      as_given(fmt::format("warning: this plans for full sequences, since {}", refusal.what()));
    }
  });
  fill_in_lengths(settings, model->config(), 0);
  settings.step_size = step_size_of(settings, data);
  blueprint = std::make_unique<Blueprint>(settings, purpose, notify, world, model);
}

}  // namespace spillway

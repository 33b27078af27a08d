#include "optim/run/run_data.h"

#include <algorithm>

namespace spillway {

RunData open_run_data(Settings& settings, const SourceModel& model, const Notify& notify) {
  if (settings.random_data == !settings.data.empty()) refuse("give either --data FILE or --random-data");
  if (settings.eval_split && !settings.eval_data.empty()) refuse("give either --eval-data or --eval-split, not both");
  const ModelConfig& config = model.config();
  settings.seq_len = settings.seq_len.value_or(std::min(kDefaultSequenceLength, config.max_positions));
  settings.batch = settings.batch.value_or(kDefaultBatch);
  config.check_sequence_length(*settings.seq_len);
  const auto open = [&](const std::string& file, bool shuffle) {
    return Dataset::open({file, model.folder(), config.vocabulary, *settings.seq_len, !settings.no_pack, shuffle,
                          settings.seed, !config.masked_lm},
                         notify);
  };
  constexpr int64_t kMostRandomSteps = 16;
  const int64_t random_steps = std::min(settings.steps.value_or(kMostRandomSteps), kMostRandomSteps);
  RunData data{settings.random_data ? Dataset::random(*settings.batch * random_steps, *settings.seq_len,
                                                      config.vocabulary, settings.seed)
                                    : open(settings.data.back(), !settings.no_shuffle)};
  if (settings.eval_split) data.evaluation = data.training.hold_out(*settings.eval_split, settings.seed);
  if (!settings.eval_data.empty()) data.evaluation = open(settings.eval_data.back(), false);
  return data;
}

}  // namespace spillway

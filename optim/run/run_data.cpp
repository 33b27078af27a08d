#include "optim/run/run_data.h"

#include <fmt/chrono.h>

#include <algorithm>
#include <ctime>

#include "optim/data/corpus.h"

namespace spillway {
namespace {

Dataset random_rows(const Settings& settings, const ModelConfig& config) {
  constexpr int64_t kMostSteps = 16;
  const int64_t steps = std::min(settings.steps.value_or(kMostSteps), kMostSteps);
  return Dataset::random(*settings.batch * steps, *settings.seq_len, config.vocabulary, settings.seed);
}

}  // namespace

DataOptions data_options(Settings& settings, const SourceModel& model) {
  const bool pairs = settings.loss == LossKind::kDpo;
  if (pairs && model.config().masked_lm) refuse("--loss dpo needs a model that writes answers, not a masked one");
  if (settings.seq_len) model.config().check_sequence_length(*settings.seq_len);
  if (settings.template_date.empty()) settings.template_date = fmt::format("{:%F}", fmt::localtime(std::time(nullptr)));
  return {.sources = settings.data,
          .model_folder = model.folder(),
          .chat_template = settings.chat_template,
          .template_date = settings.template_date,
          .vocabulary = model.config().vocabulary,
          .pack = !settings.no_pack,
          .shuffle = !settings.no_shuffle,
          .seed = settings.seed,
          .causal = !model.config().masked_lm,
          .pairs = pairs};
}

void fill_in_lengths(Settings& settings, const ModelConfig& config, int64_t longest_row) {
  constexpr int64_t kStep = 256;  // Round lengths suit the kernels, and divide among ranks.
  int64_t batch = kDefaultBatch;
  if (!settings.seq_len) {
    const int64_t usual = std::min(kDefaultSequenceLength, config.max_positions);
    const int64_t length = std::clamp((longest_row + kStep - 1) / kStep * kStep, usual, config.max_positions);
    config.check_sequence_length(length);
    settings.seq_len = length;
    batch = std::max<int64_t>(1, (kDefaultBatch * usual + length / 2) / length);
  }
  settings.batch = settings.batch.value_or(static_cast<int>(batch));
}

RunData open_run_data(Settings& settings, const SourceModel& model, const Notify& notify) {
  if (settings.random_data == !settings.data.empty()) refuse("give either --data FILE or --random-data");
  if (settings.eval_split && !settings.eval_data.empty()) refuse("give either --eval-data or --eval-split, not both");
  DataOptions options = data_options(settings, model);
  if (settings.random_data && options.pairs) refuse("--loss dpo needs --data with pairs, not --random-data");
  DataOptions held_options = options;
  held_options.sources = settings.eval_data;
  held_options.shuffle = false;
  held_options.for_evaluation = true;

  const data::Corpus training(options, notify);
  const data::Corpus evaluation(held_options, notify);
  const ModelConfig& config = model.config();
  fill_in_lengths(
      settings, config,
      std::max(training.longest_row_within(config.max_positions), evaluation.longest_row_within(config.max_positions)));
  options.seq_len = held_options.seq_len = *settings.seq_len;

  RunData data{settings.random_data ? random_rows(settings, config) : Dataset::open(training, options, notify)};
  if (settings.eval_split) data.evaluation = data.training.hold_out(*settings.eval_split, settings.seed);
  if (!settings.eval_data.empty()) data.evaluation = Dataset::open(evaluation, held_options, notify);
  data.chat_tokens = training.chat_tokens(model.folder());
  return data;
}

}  // namespace spillway

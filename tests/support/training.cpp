#include "tests/support/training.h"

#include <algorithm>
#include <cmath>
#include <sstream>

#include "chunks/state/random_weights.h"
#include "models/hf/config.h"
#include "models/hf/weights.h"
#include "tests/support/device.h"
#include "tests/support/files.h"

namespace spillway::test {

Rows Rows::of_fixtures() {
  Rows rows;
  std::istringstream lines(read_file(fixture("models/rows.jsonl")));
  for (std::string line; std::getline(lines, line);) {
    const auto array = [row = Json::parse(line, "rows.jsonl")](const std::string& key) {
      std::vector<int32_t> values;
      for (const Json& item : row[key].items(1000)) values.push_back(static_cast<int32_t>(item.integer(-100, 1000)));
      return values;
    };
    rows.add(array("input_ids"), array("labels"));
  }
  return rows;
}

Rows Rows::random(const std::vector<int>& lengths, uint64_t seed, int first_id, int end_id) {
  Rows rows;
  uint32_t drawn = 0;
  for (const int length : lengths) {
    std::vector<int32_t> ids(length);
    for (int32_t& id : ids)
      id = first_id + static_cast<int>(RandomKey{seed}.with(0).bits(drawn++) % (end_id - first_id));
    rows.add(ids, ids);
  }
  return rows;
}

Row Rows::add(std::vector<int32_t> ids, std::vector<int32_t> labels) {
  rows_.push_back({arrays_.emplace_back(std::move(ids)), arrays_.emplace_back(std::move(labels))});
  return rows_.back();
}

std::vector<Sequence> Rows::unpacked() const {
  std::vector<Sequence> sequences;
  for (const Row& row : rows_) sequences.push_back({row});
  return sequences;
}

std::vector<Sequence> Rows::packed(const std::vector<std::vector<int>>& sequences) const {
  std::vector<Sequence> result;
  for (const std::vector<int>& indices : sequences) {
    result.emplace_back();
    for (const int index : indices) result.back().push_back(rows_.at(index));
  }
  return result;
}

DecoderConfig small_decoder() {
  return {.vocabulary = 50,
          .hidden = 24,
          .intermediate = 36,
          .layers = 2,
          .heads = 4,
          .kv_heads = 2,
          .head_size = 8,
          .init_deviation = 0.15F,
          .qkv_bias = true,
          .output_bias = true,
          .qk_norm = true,
          .windows = {0, 5},
          .rope_frequencies = {1, 0.3F, 0.1F, 0.03F}};
}

std::vector<StateFormat> all_formats() {
  std::vector<StateFormat> formats;
  for (const Moments moments : {Moments::kNone, Moments::kFp32, Moments::kBf16, Moments::kInt8}) {
    formats.push_back({.moments = moments});
    for (const DType type : {DType::kBf16, DType::kFp16}) {
      for (const DType gradients : {type, DType::kFp32}) {
        for (const bool master : {true, false}) formats.push_back({type, gradients, master, moments});
      }
    }
  }
  return formats;
}

std::string describe(const StateFormat& format) {
  constexpr std::array kMoments = {"no", "fp32", "bf16", "int8"};
  return fmt::format("{} weights {} a master, {} gradients, {} moments", name_of(format.weights),
                     format.master_weights ? "with" : "without", name_of(format.gradients),
                     kMoments[static_cast<int>(format.moments)]);
}

Placer statically(Fractions fractions, int micro_batch, FixedChoices fixed) {
  return [=](const Workload& workload) {
    return StaticPolicy(fractions, fixed)
        .place(workload, micro_batch, static_cast<int>(fixed.recompute.value_or(Recompute::kNone)));
  };
}

Placer at_random(uint64_t seed, int micro_batch) {
  return [=](const Workload& workload) {
    uint32_t drawn = 0;
    const auto below = [&](uint32_t end) { return static_cast<int>(RandomKey{seed}.with(0).bits(drawn++) % end); };
    Placement placement = statically({}, micro_batch)(workload);
    placement.prefetch = below(3) * below(5);
    for (ChunkPlacement& chunk : placement.chunks) {
      chunk = {static_cast<Space>(below(2)), static_cast<Space>(below(2)), below(2) == 0};
    }
    for (UpdatePath& path : placement.slices) path = static_cast<UpdatePath>(below(4));
    for (ActivationPlan& block : placement.blocks) block = {static_cast<Recompute>(below(5)), below(2) == 0};
    return placement;
  };
}

Recipe Recipe::of_fixture(const std::string& backend, const std::string& name) {
  Recipe recipe{.backend = backend,
                .weights = fixture("models/" + (name.starts_with("rope") ? "llama" : name)),
                .step = {.batch = 8, .sequence_length = 208, .max_grad_norm = 0.1, .chunk_size = 4000},
                .place = statically({}, 8)};
  recipe.session.optimizer = {.learning_rate = {3e-3}, .beta2 = 0.95, .epsilon = 1e-4, .weight_decay = 0.1};
  const ModelConfig model = read_model_config(fixture("models/" + name));
  const FineTuning tuning{.balance_weight = model.balance_loss.value_or(BalanceLoss{}).coefficient};
  recipe.model = [=](const GraphOptions& options) { return model.graph(options, tuning); };
  return recipe;
}

Recipe Recipe::with(const StateFormat& format) const {
  Recipe recipe = *this;
  recipe.graph.type = format.weights;
  recipe.graph.gradient_type = format.gradients;
  recipe.step.master_weights = format.master_weights;
  recipe.step.moments = format.moments;
  return recipe;
}

Recipe Recipe::with(Placer placer) const {
  Recipe recipe = *this;
  recipe.place = std::move(placer);
  return recipe;
}

std::unique_ptr<TrainingStep> Recipe::make_step() const {
  GraphOptions options = graph;
  if (backend == "cuda") options.device = gpu_abilities();
  options.deterministic = deterministic;
  return std::make_unique<TrainingStep>(model ? model(options) : decoder_graph(config, options), step);
}

void TensorsSource::read(const std::string& name, int64_t first, std::span<float> out) const {
  const std::vector<float>& values = tensors_.at(name);
  if (first < 0 || first + out.size() > values.size()) fail("{} was read beyond its end", name);
  std::copy_n(values.begin() + first, out.size(), out.begin());
}

Training::Training(const Recipe& recipe, std::unique_ptr<Backend> backend) : step_(recipe.make_step()) {
  const Machine machine = reference_machine();
  Plan plan = make_plan({*step_, machine}, recipe.place(*step_));
  if (recipe.tamper) recipe.tamper(plan.schedule);
  // Each schedule gets its own delays, and the same on every run.
  const uint64_t delay_seed = recipe.delayed ? plan.schedule.instructions.size() + plan.footprint.device : 0;
  backend_ = backend ? std::move(backend) : make_backend(recipe.backend, recipe.deterministic, delay_seed);
  session_.emplace(*backend_, *step_, machine, std::move(plan), recipe.session);
  const Graph& graph = step_->graph();
  if (recipe.weights.empty()) {
    session_->state().load(Field::kWeight, RandomWeights(graph.parameters(), 1));
  } else {
    const WeightFiles files(recipe.weights, read_config_file(recipe.weights), {});
    session_->state().load(Field::kWeight, files);
  }
}

Tensors Training::read(Field field) {
  Tensors tensors;
  for (const Parameter& parameter : step_->graph().parameters()) {
    if (field != Field::kWeight && !parameter.trainable) continue;
    for (const TensorInfo& part : parameter.parts) {
      std::vector<float>& values = tensors[part.name];
      values.resize(element_count(part.shape));
      session_->state().read(field, part.name, 0, values);
    }
  }
  return tensors;
}

Tensors Training::gradients() const {
  Tensors tensors;
  for (const Parameter& parameter : step_->graph().parameters()) {
    if (!parameter.trainable) continue;
    for (const TensorInfo& part : parameter.parts) tensors[part.name] = session_->gradient(part.name);
  }
  return tensors;
}

Tensors Training::state() {
  Tensors tensors = read(Field::kWeight);
  if (step_->format().moments == Moments::kNone) return tensors;
  for (auto& [name, values] : read(Field::kFirstMoment)) tensors[name + "/1"] = std::move(values);
  for (auto& [name, values] : read(Field::kSecondMoment)) tensors[name + "/2"] = std::move(values);
  return tensors;
}

void Training::load_weights(const Tensors& weights) {
  session_->state().load(Field::kWeight, TensorsSource(weights),
                         [&](const std::string& name) { return weights.contains(name); });
}

Tensors with_grown_adapters(Tensors weights) {
  for (auto& [name, values] : weights) {
    for (size_t i = 0; is_adapter(name) && i < values.size(); ++i)
      values[i] = 0.1F * std::sin(static_cast<float>(i * i + name.size()));
  }
  return weights;
}

Tensors outcome(Training& training) {
  std::vector<float> results;
  for (int step = 0; step < 4; ++step) {
    const Rows rows = Rows::random({24, 7, 1, 13, 20 - step}, step);
    const StepResult result = training->step(step == 2 ? rows.packed({{1, 3}}) : rows.packed({{0}, {1, 2, 3}, {4}}));
    if (result.skipped || !std::isfinite(result.loss)) fail("step {} is not finite", step + 1);
    results.push_back(static_cast<float>(result.loss));
    results.push_back(static_cast<float>(result.gradient_norm));
  }
  Tensors tensors = training.state();
  tensors["losses and norms"] = results;
  return tensors;
}

Tensors outcome(const Recipe& recipe) {
  Training training(recipe);
  return outcome(training);
}

std::string first_difference(const Tensors& actual, const Tensors& expected) {
  if (actual.size() != expected.size()) return fmt::format("{} tensors, not {}", actual.size(), expected.size());
  for (const auto& [name, values] : expected) {
    const std::vector<float>& others = actual.at(name);
    for (size_t i = 0; i < values.size(); ++i) {
      if (bits_of(others.at(i)) == bits_of(values[i])) continue;
      return fmt::format("{}[{}] is {}, not {}", name, i, others[i], values[i]);
    }
  }
  return "";
}

std::string beyond_tolerance(const Tensors& actual, const Tensors& expected, double of_largest, double absolute) {
  if (actual.size() != expected.size()) return fmt::format("{} tensors, not {}", actual.size(), expected.size());
  std::string text;
  for (const auto& [name, values] : expected) {
    const std::string wrong = mismatch(Table(actual.at(name)), Table(values), {0, of_largest, absolute});
    if (!wrong.empty()) text += fmt::format("{}: {}\n", name, wrong);
  }
  return text;
}

}  // namespace spillway::test

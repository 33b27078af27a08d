#include <algorithm>

#include "chunks/state/state_dict.h"
#include "optim/library/own_model.h"
#include "optim/library/own_policy.h"
#include "optim/run/traced.h"

namespace spillway {
namespace {

Settings options_of(const std::string& model, const TrainingSettings& settings) {
  const auto require = [](const char* name, double value, double least) {
    if (!(value >= least)) refuse("the setting {} is {}; give {} or more", name, value, least);
  };
  require("batch", settings.batch, 1);
  require("seq_len", static_cast<double>(settings.seq_len.value_or(2)), 2);
  require("lr", settings.lr.value_or(0), 0);
  require("weight_decay", settings.weight_decay, 0);
  require("chunk_size", static_cast<double>(settings.chunk_size.value_or(1)), 1);
  require("lora_rank", static_cast<double>(settings.lora_rank), 0);
  require("lora_alpha", settings.lora_alpha.value_or(0), 0);
  Settings options;
  options.model = model;
  options.batch = settings.batch;
  options.seq_len = settings.seq_len;
  options.lr = settings.lr;
  options.lr_schedule = LearningRateShape::kConstant;
  options.warmup = 0;
  options.weight_decay = settings.weight_decay;
  options.seed = settings.seed;
  if (settings.cpu) options.device = DeviceKind::kCpu;
  if (settings.fp32) options.precision = DType::kFp32;
  options.gpu_memory = settings.gpu_memory;
  options.host_memory = settings.host_memory;
  options.chunk_size = settings.chunk_size;
  options.freeze = settings.freeze;
  options.lora_rank = settings.lora_rank;
  options.lora_alpha = settings.lora_alpha;
  options.lora_target = settings.lora_target;
  return options;
}

Field field_of(StatePart part) {
  if (part == StatePart::kWeights) return Field::kWeight;
  return part == StatePart::kFirstMoments ? Field::kFirstMoment : Field::kSecondMoment;
}

// Between the installed header's dicts and those of chunks/, with no copy of the values.
template <class To, class From>
To moved_into(From from) {
  To to;
  for (auto& [name, tensor] : from) to[name] = {std::move(tensor.shape), std::move(tensor.values)};
  return to;
}

}  // namespace

class Training::State {
 public:
  State(Settings options, const TrainingSettings& settings, std::shared_ptr<const SourceModel> own)
      : blueprint(
            std::move(options), Blueprint::Purpose::kRun, settings.notify ? settings.notify : [](const std::string&) {},
            nullptr, std::move(own)),
        tensors(blueprint.step().graph().tensors()) {
    const std::shared_ptr<const TensorSource> weights = blueprint.open_weights().source;
    session =
        blueprint.make_session(settings.policy ? plan_with(settings.policy, blueprint.problem()) : blueprint.plan(), 1);
    session->state().load(Field::kWeight, *weights);
  }

  const TensorInfo& find(const std::string& name) const {
    const auto found = std::ranges::find(tensors, name, &TensorInfo::name);
    if (found == tensors.end()) refuse("there is no tensor {}; their names are like {}", name, tensors.back().name);
    return *found;
  }

  std::vector<TensorInfo> tensors_in(StatePart part) const {
    return tensors_with(field_of(part), blueprint.step().graph().parameters(), blueprint.step().format());
  }

  TraceReport report() const { return trace_report(blueprint, session->plan(), trace_step(session->plan())); }

  Blueprint blueprint;
  std::vector<TensorInfo> tensors;
  std::unique_ptr<Session> session;
};

Training::Training(const OwnModel& model, const TrainingSettings& settings) {
  Settings options = options_of("own model", settings);
  options.from_scratch = true;
  state_ = std::make_unique<State>(options, settings, std::make_shared<SourceModel>(options, config_of(model)));
}

Training::Training(const std::string& hugging_face_folder_or_name, const TrainingSettings& settings)
    : state_(std::make_unique<State>(options_of(hugging_face_folder_or_name, settings), settings, nullptr)) {}

Training::~Training() = default;
Training::Training(Training&&) noexcept = default;
Training& Training::operator=(Training&&) noexcept = default;

double Training::step(std::span<const TokenRow> rows) {
  const Blueprint& blueprint = state_->blueprint;
  if (rows.empty() || std::ssize(rows) > *blueprint.options().batch) {
    refuse("a step got {} rows; give from 1 to the batch, {}", rows.size(), *blueprint.options().batch);
  }
  const auto known = [&](int32_t id) { return id >= 0 && id < blueprint.config().vocabulary; };
  std::vector<Sequence> sequences;
  for (const TokenRow& row : rows) {
    const std::vector<int32_t>& labels = row.labels.empty() ? row.ids : row.labels;
    if (row.ids.empty() || std::ssize(row.ids) > blueprint.step().sequence_length() ||
        labels.size() != row.ids.size()) {
      refuse("row {} has {} ids and {} labels; give as many of each, from 1 to seq_len, {}", sequences.size(),
             row.ids.size(), labels.size(), blueprint.step().sequence_length());
    }
    for (size_t i = 0; i < labels.size(); ++i) {
      if (known(row.ids[i]) && (known(labels[i]) || labels[i] == kIgnoredLabel)) continue;
      refuse("row {} has id {} with label {}, but the vocabulary has {} tokens", sequences.size(), row.ids[i],
             labels[i], blueprint.config().vocabulary);
    }
    sequences.push_back({Row{row.ids, labels}});
  }
  return state_->session->step(sequences).loss;
}

std::vector<std::string> Training::tensor_names() const {
  std::vector<std::string> names(state_->tensors.size());
  std::ranges::transform(state_->tensors, names.begin(), &TensorInfo::name);
  return names;
}

std::vector<float> Training::tensor(const std::string& name) {
  std::vector<float> values(element_count(state_->find(name).shape));
  state_->session->state().read(Field::kWeight, name, 0, values);
  return values;
}

void Training::set_tensor(const std::string& name, std::span<const float> values) {
  const TensorInfo& tensor = state_->find(name);
  if (std::ssize(values) != element_count(tensor.shape)) {
    refuse("{} has {} elements, but {} were given", name, element_count(tensor.shape), values.size());
  }
  const StateDict dict = {{name, {tensor.shape, {values.begin(), values.end()}}}};
  spillway::load_state_dict(state_->session->state(), Field::kWeight, {&tensor, 1}, dict);
}

NamedTensors Training::state_dict(StatePart part) {
  const FieldSource source(state_->session->state(), field_of(part));
  return moved_into<NamedTensors>(get_state_dict(source, state_->tensors_in(part)));
}

void Training::for_each_state_shard(StatePart part, int64_t max_bytes, const std::function<void(NamedTensors)>& visit) {
  const FieldSource source(state_->session->state(), field_of(part));
  spillway::for_each_state_shard(source, state_->tensors_in(part), max_bytes,
                                 [&](StateDict shard) { visit(moved_into<NamedTensors>(std::move(shard))); });
}

UnmatchedKeys Training::load_state_dict(StatePart part, NamedTensors tensors, bool strict) {
  KeyMismatch keys = spillway::load_state_dict(state_->session->state(), field_of(part), state_->tensors_in(part),
                                               moved_into<StateDict>(std::move(tensors)),
                                               strict ? Strictness::kStrict : Strictness::kLenient);
  return {std::move(keys.missing), std::move(keys.unexpected)};
}

int64_t Training::steps() const { return state_->session->progress().steps; }

void Training::set_steps(int64_t steps) {
  if (steps < 0) refuse("the count of steps is {}; give 0 or more", steps);
  state_->session->restore({.steps = steps, .updates = steps});
}

std::vector<float> Training::gradient(const std::string& name) const {
  return state_->session->gradient(state_->find(name).name);
}

int64_t Training::device_bytes() const { return state_->session->plan().footprint.device; }
int64_t Training::host_bytes() const { return state_->session->plan().footprint.host; }
std::string Training::trace() const { return trace_text(state_->report()); }
std::string Training::trace_html() const { return trace_page(state_->report()); }

}  // namespace spillway

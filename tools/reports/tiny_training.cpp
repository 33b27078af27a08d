#include <algorithm>
#include <array>
#include <nlohmann/json.hpp>

#include "models/hf/config.h"
#include "optim/session/blueprint.h"
#include "runtime/io/json.h"
#include "tools/reports/self_check.h"

namespace spillway {
namespace {

constexpr int kVocabulary = 2003;
constexpr int kHidden = 256;
constexpr int kExperts = 8;
constexpr int kLength = 512;

ModelConfig config_of(const TinyModel& model) {
  // With this deviation attention is far from uniform, so that a wrong mask or scale shows.
  nlohmann::json config = {{"vocab_size", kVocabulary},   {"hidden_size", kHidden},
                           {"intermediate_size", 512},    {"num_hidden_layers", 2},
                           {"initializer_range", 0.06},   {"max_position_embeddings", kLength},
                           {"tie_word_embeddings", false}};
  config.update(nlohmann::json::parse(model.config));
  return read_model_config(Json::parse(config.dump(), model.name));
}

// Rounding must change no token's experts, which would swamp every other error. So each token's embedding names its two
// in the first columns, and the routers read only those. Their loads are uneven, and the last gets nothing.
class TinyWeights final : public TensorSource {
 public:
  TinyWeights(std::shared_ptr<const TensorSource> random, bool has_experts)
      : random_(std::move(random)), has_experts_(has_experts) {}

  void read(const std::string& name, int64_t first, std::span<float> out) const override {
    random_->read(name, first, out);
    const bool is_router = has_experts_ && name.ends_with(".gate.weight");
    const bool is_embedding = has_experts_ && name.ends_with("embed_tokens.weight");
    const bool is_decay = name.ends_with("A_log");
    for (int64_t index = first; float& value : out) {
      const int64_t row = index / kHidden;
      const int64_t column = index % kHidden;
      // Norms' weights and biases start as constants, under which a wrong index would not show.
      value += 0.05F * (static_cast<float>(RandomKey{name.size()}.bits(index++)) * 0x1p-31F - 1);
      if (is_decay) value = -4;  // DeltaNet's state then outlasts a chunk.
      if (is_router) value = column == row ? 0.25F : 0;
      if (is_embedding) value *= 30;  // So that the other columns count as much as these.
      if (is_embedding && column < kExperts) value = column == row % 2 || column == 2 + row % 5 ? 12 : 0;
      value = widen(narrow<Bf16>(value));
    }
  }

 private:
  std::shared_ptr<const TensorSource> random_;
  bool has_experts_;
};

// Two micro-batches: full rows, and packed ones. The first quarter of a row is its prompt.
class TinyBatch {
 public:
  TinyBatch() {
    for (int i = 0; i < kSequences * kLength; ++i)
      ids_.push_back(static_cast<int32_t>(RandomKey{1}.bits(i) % kVocabulary));
    labels_ = ids_;
    const std::array<std::vector<size_t>, kSequences> lengths = {
        {{kLength}, {kLength}, {301, 37, 2, 129}, {64, 190, 7, 150}}};
    size_t first = 0;
    for (const std::vector<size_t>& rows : lengths) {
      Sequence& sequence = sequences_.emplace_back();
      for (const size_t length : rows) {
        std::ranges::fill(std::span(labels_).subspan(first, length / 4), kIgnoredLabel);
        sequence.push_back({std::span(ids_).subspan(first, length), std::span(labels_).subspan(first, length)});
        first += length;
      }
    }
  }

  std::span<const Sequence> sequences() const { return sequences_; }

  static constexpr int kSequences = 4;

 private:
  std::vector<int32_t> ids_;
  std::vector<int32_t> labels_;
  std::vector<Sequence> sequences_;
};

}  // namespace

// On Hopper the groups of heads decide whose backward pass takes the packed rows, so there is a model for each.
std::span<const TinyModel> tiny_models() {
  static const std::vector<TinyModel> kModels = {
      {"dense", R"({"model_type": "qwen3", "num_attention_heads": 5, "num_key_value_heads": 1, "head_dim": 128})"},
      {"dense with a window, offloaded",
       R"({"model_type": "mistral", "num_attention_heads": 4, "num_key_value_heads": 2, "sliding_window": 100})", true},
      {"experts", R"({"model_type": "qwen3_moe", "num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 128,
          "num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 192, "norm_topk_prob": true})"},
      {"DeltaNet", R"({"model_type": "qwen3_5_text", "num_attention_heads": 2, "num_key_value_heads": 1,
          "full_attention_interval": 2, "linear_num_key_heads": 1, "linear_num_value_heads": 2})"},
      {"wide heads", R"({"model_type": "gemma3_text", "num_attention_heads": 2, "num_key_value_heads": 1,
          "head_dim": 256, "sliding_window": 100, "sliding_window_pattern": 2})"},
      {"LoRA", R"({"model_type": "qwen2", "num_attention_heads": 4, "num_key_value_heads": 2})", false, 16},
  };
  return kModels;
}

TinyResult train_tiny(const TinyModel& model, DeviceKind device, DType precision) {
  Settings settings;
  settings.seq_len = kLength;
  settings.batch = TinyBatch::kSequences;
  settings.micro_batch = 2;
  settings.lora_rank = model.lora_rank;
  settings.device = device;
  settings.precision = precision;
  settings.offload_optim_frac = settings.offload_param_frac = settings.shard_param_frac = model.offloaded ? 0.5 : 0;
  settings.recompute = model.offloaded ? RecomputeChoice::kAll : RecomputeChoice::kNone;
  const ModelConfig config = config_of(model);
  Blueprint blueprint(
      settings, Blueprint::Purpose::kRun, [](const std::string&) {}, nullptr,
      std::make_shared<SourceModel>(settings, config));
  const std::unique_ptr<Session> session = blueprint.make_session(blueprint.plan(), 1);
  session->state().load(Field::kWeight, TinyWeights(blueprint.open_weights().source, config.balance_loss.has_value()));

  const TinyBatch batch;
  const PassOptions options{.divisor = TinyBatch::kSequences * kLength, .log_probabilities = true};
  // A GPU first takes steps that change no weight, so that the last finds what they leave in memory and in the caches.
  for (int step = 0; device == DeviceKind::kCuda && step < 2; ++step) {
    session->forward_backward(batch.sequences(), options);
    session->update(0);
  }
  PassResult pass = session->forward_backward(batch.sequences(), options);
  TinyResult result{.log_probabilities = std::move(pass.log_probabilities)};
  if (session->update(1e-3).skipped) return result;
  for (const TensorInfo& tensor : blueprint.step().graph().tensors()) {
    if (model.lora_rank > 0 && !is_adapter(tensor.name)) continue;
    result.gradients[tensor.name] = {tensor.shape, session->gradient(tensor.name)};
  }
  result.loss_drop = pass.loss - session->forward(batch.sequences()).loss;
  return result;
}

}  // namespace spillway

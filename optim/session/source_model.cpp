#include "optim/session/source_model.h"

#include <fnmatch.h>

#include <algorithm>
#include <nlohmann/json.hpp>

#include "chunks/state/random_weights.h"
#include "models/families/decoder.h"
#include "models/hf/config.h"
#include "models/hf/export.h"
#include "models/hf/weights.h"
#include "optim/data/hub.h"
#include "runtime/base/hash.h"

namespace spillway {
namespace {

bool matches(const std::string& glob, const std::string& name) { return fnmatch(glob.c_str(), name.c_str(), 0) == 0; }

void check_frozen(const Graph& graph, const std::vector<std::string>& globs) {
  const std::vector<TensorInfo> tensors = graph.tensors();
  for (const std::string& glob : globs) {
    if (std::ranges::none_of(tensors, [&](const TensorInfo& tensor) { return matches(glob, tensor.name); })) {
      refuse("--freeze '{}' matches no tensor; their names are like {}", glob, tensors[tensors.size() / 2].name);
    }
  }
}

}  // namespace

SourceModel::SourceModel(const Settings& settings, bool with_weights, Notify notify)
    : from_scratch_(settings.from_scratch), seed_(settings.seed), notify_(std::move(notify)) {
  if (settings.model.empty()) refuse("--model is needed: a Hugging Face folder or hub name");
  folder_ = resolve_model(settings.model, settings.revision, with_weights && !from_scratch_, notify_).folder;
  config_ = read_model_config(folder_);
}

SourceModel::SourceModel(const Settings& settings, ModelConfig own)
    : from_scratch_(true), seed_(settings.seed), config_(std::move(own)) {}

Graph SourceModel::graph(const Settings& settings, const Mesh& mesh, const Abilities& device) const {
  const Lora lora{settings.lora_rank, settings.lora_alpha.value_or(0), settings.lora_target};
  const auto is_frozen = [globs = settings.freeze, adapted = lora.rank > 0](const std::string& name) {
    return (adapted && !is_adapter(name)) ||
           std::ranges::any_of(globs, [&](const auto& glob) { return matches(glob, name); });
  };
  const GraphOptions options{.type = *settings.precision,
                             .gradient_type = *settings.grad_dtype,
                             .mesh = mesh,
                             .is_frozen = is_frozen,
                             .device = device,
                             .deterministic = settings.deterministic};
  if (lora.rank > 0 && !config_.architecture.ends_with("ForCausalLM")) {
    refuse("--lora-rank works with Llama-like decoders, not with {}; --freeze trains part of any model",
           config_.architecture);
  }
  Graph graph = lora.rank == 0 ? config_.graph(options) : decoder_graph(read_decoder_config(folder_), options, lora);
  lora.check_targets(graph.tensors());
  check_frozen(graph, settings.freeze);
  return graph;
}

SourceModel::Weights SourceModel::open_weights(const Graph& graph) const {
  const std::vector<TensorInfo> tensors = graph.tensors();
  if (from_scratch_) {
    auto random = std::make_unique<RandomWeights>(graph.parameters(), seed_);
    return {with_new_adapters(std::move(random), tensors, seed_),
            folder_.empty() ? DType::kFp32 : configured_dtype(folder_)};
  }
  auto files = std::make_unique<WeightFiles>(folder_, without_adapters(tensors), config_.tied_embeddings, notify_);
  const DType type = files->stored_type();
  return {with_new_adapters(std::move(files), tensors, seed_), type};
}

// The config and a sample of the weights, so that the folder may move but not become another model's.
std::string SourceModel::fingerprint(const Graph& graph, const Weights& weights) const {
  constexpr size_t kTensors = 16;
  constexpr int64_t kElements = 64;
  Hash hash;
  hash.add(read_config_file(folder_).value().dump());
  std::vector<TensorInfo> tensors = without_adapters(graph.tensors());
  std::ranges::sort(tensors, {}, &TensorInfo::name);
  for (size_t sample = 0; sample < kTensors && !from_scratch_; ++sample) {
    const TensorInfo& tensor = tensors[sample * tensors.size() / kTensors];
    std::vector<float> values(std::min(kElements, element_count(tensor.shape)));
    weights.source->read(tensor.name, 0, values);
    for (const float value : values) hash.add(bits_of(value));
  }
  return fmt::format("the model with fingerprint {:016x}", hash.value());
}

}  // namespace spillway

#include "models/hf/quantised_base.h"

#include <algorithm>
#include <unordered_map>

#include "models/hf/quantization.h"
#include "runtime/base/quantise.h"
#include "runtime/host/parallel.h"

namespace spillway {
namespace {

class Encoded final : public TensorSource {
 public:
  Encoded(std::shared_ptr<const TensorSource> source, std::shared_ptr<const TensorSource> base, const Graph& graph)
      : source_(std::move(source)), base_(std::move(base)) {
    for (const Parameter& parameter : graph.parameters()) {
      if (parameter.encoding.is_plain()) continue;
      for (const TensorInfo& part : parameter.parts) encodings_[part.name] = parameter.encoding;
    }
  }

  void read(const std::string& name, int64_t first, std::span<float> out) const override {
    const auto found = encodings_.find(name);
    if (found == encodings_.end()) return source_->read(name, first, out);
    parallel_blocks(std::ssize(out), 128 * kKiB, [&](int64_t begin, int64_t end) {
      dequantise_from(found->second, first + begin, out.subspan(begin, end - begin),
                      [&](int64_t start, const CodeRun& run) { base_->read_codes(name, start, run); });
    });
  }

  void read_codes(const std::string& name, int64_t first, const CodeRun& out) const override {
    base_->read_codes(name, first, out);
  }

 private:
  std::shared_ptr<const TensorSource> source_;
  std::shared_ptr<const TensorSource> base_;
  std::unordered_map<std::string, Encoding> encodings_;
};

}  // namespace

std::function<Codes(const std::string&)> base_codes(const BaseChoice& choice, const Json& config,
                                                    const TensorNames& names,
                                                    std::shared_ptr<const WeightFiles> weights) {
  if (choice.asked && !choice.adapted) {
    refuse("--base-dtype is for the frozen base of a LoRA run; add --lora-rank 16, or leave it out to train in full");
  }
  if (!choice.adapted) return {};
  const Quantization scheme = read_quantization(config);
  if (choice.asked && (scheme.codes == Codes::kPlain || choice.from_scratch)) {
    return [codes = *choice.asked](const std::string& /*tensor*/) { return codes; };
  }
  if (scheme.codes == Codes::kPlain) return {};
  if (choice.asked && choice.asked != scheme.codes) {
    refuse("--base-dtype is {}, but the model is already quantised, as {}; leave it out, or use the bf16 release",
           name_of(*choice.asked), name_of(scheme.codes));
  }
  if (!weights) return [scheme, names](const std::string& tensor) { return scheme.codes_of(tensor, names); };
  return [weights = std::move(weights)](const std::string& tensor) { return weights->codes_of(tensor); };
}

bool has_codes(const Graph& graph) {
  return std::ranges::any_of(graph.parameters(), [](const Parameter& each) { return !each.encoding.is_plain(); });
}

std::shared_ptr<const TensorSource> as_encoded(std::shared_ptr<const TensorSource> source,
                                               std::shared_ptr<const TensorSource> base, const Graph& graph) {
  if (!has_codes(graph)) return source;
  return std::make_shared<Encoded>(std::move(source), std::move(base), graph);
}

}  // namespace spillway

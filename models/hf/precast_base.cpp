#include "models/hf/precast_base.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <unordered_set>
#include <utility>

#include "runtime/base/fp8.h"

namespace spillway {
namespace {

using Code = Coded<Codes::kFp8>;

template <class T>
void cast_group(float* __restrict values, std::byte* __restrict codes, std::byte* scale) {
  int32_t largest = 0;
  for (int i = 0; i < Code::kGroup; ++i) {
    values[i] = widen(narrow<T>(values[i]));
    largest = std::max(largest, static_cast<int32_t>(bits_of(values[i]) & 0x7fffffffU));
  }
  const float step = fp8_scale(Fp8Format::kE4m3, largest);
  std::memcpy(scale, &step, sizeof step);
  const float inverse = 1 / step;
  for (int i = 0; i < Code::kGroup; ++i) codes[i] = std::byte{fp8_code(Fp8Format::kE4m3, values[i] * inverse)};
}

class Precast final : public TensorSource {
 public:
  Precast(std::shared_ptr<const TensorSource> source, DType type) : source_(std::move(source)), type_(type) {}

  void read(const std::string& name, int64_t first, std::span<float> out) const override {
    source_->read(name, first, out);
  }

  void read_codes(const std::string& name, int64_t first, const CodeRun& out) const override {
    std::array<float, 32768> values;
    for (int64_t done = 0; done < out.count; done += std::ssize(values)) {
      const int64_t count = std::min(std::ssize(values), out.count - done);
      read(name, first + done, std::span(values).first(count));
      with_type(type_, [&]<class T>(T) {
        for (int64_t i = 0; i < count; i += Code::kGroup) {
          const int64_t at = out.at + done + i;
          cast_group<T>(&values[i], out.blocks + Code::code_offset(at), out.blocks + Code::scale_offset(at));
        }
      });
    }
  }

 private:
  std::shared_ptr<const TensorSource> source_;
  DType type_;
};

}  // namespace

std::function<Codes(const std::string&)> precast_codes(const Graph& plain) {
  auto names = std::make_shared<std::unordered_set<std::string>>();
  for (const Node& node : plain.nodes()) {
    if (!node.op->cost({.extent = {1, 1}}).in_fp8) continue;
    for (const ValueId input : node.inputs) {
      if (input == kNoValue || plain.value(input).kind != Value::Kind::kWeight) continue;
      const Parameter& weight = plain.parameter_of(input);
      if (weight.cols % Code::kGroup != 0) continue;  // Tensor ranks could not cut it between groups.
      for (const TensorInfo& part : weight.parts) names->insert(part.name);
    }
  }
  return [names](const std::string& tensor) { return names->contains(tensor) ? Codes::kFp8 : Codes::kPlain; };
}

std::shared_ptr<const TensorSource> with_precast_codes(std::shared_ptr<const TensorSource> source, DType type) {
  return std::make_shared<Precast>(std::move(source), type);
}

}  // namespace spillway

// How bitsandbytes, the fp8 releases and gpt-oss lay a quantised tensor out in a folder.

#include <algorithm>
#include <array>
#include <cstring>

#include "models/hf/config_values.h"
#include "models/hf/quantised_tensor.h"
#include "runtime/base/codes.h"
#include "runtime/base/error.h"

namespace spillway {
namespace {

constexpr int64_t kGroup = Coded<Codes::kNf4>::kGroup;
static_assert(kGroup == Coded<Codes::kFp8>::kGroup);

[[noreturn]] void refuse_part(const ShardTensor& part, std::string_view fault) {
  refuse("{}: tensor {} ({} of shape {}) {}; download the model again, or use its bf16 release",
         part.file->path().string(), part.stored->name, part.stored->type, format_shape(part.stored->shape), fault);
}

ShardTensor companion(const ShardTensor& codes, const std::string& name, const FindTensor& find) {
  const std::optional<ShardTensor> found = find(name);
  if (!found) refuse_part(codes, fmt::format("is quantised, but there is no {}", name));
  return *found;
}

ShardTensor holding(const ShardTensor& part, int64_t count, bool floats) {
  const bool right_type = floats ? dtype_of_stored(part.stored->type).has_value() : part.stored->type == "U8";
  if (right_type && element_count(part.stored->shape) == count) return part;
  refuse_part(part, fmt::format("should be {} {}", count, floats ? "floats" : "bytes"));
}

std::vector<float> floats_of(const ShardTensor& part, int64_t first, int64_t last) {
  std::vector<float> values(last + 1 - first);
  part.file->read(*part.stored, first, values);
  return values;
}

// With double quantisation the scales are themselves bytes that choose from a table, with scales and an offset.
class Nf4Tensor final : public QuantisedTensor {
 public:
  Nf4Tensor(const ShardTensor& codes, const ShardTensor& state_part, const FindTensor& find)
      : QuantisedTensor(Codes::kNf4, codes) {
    const Json state = read_state(state_part);
    for (const Json& side : state["shape"].items(kMaxStoredDimensions)) shape_.push_back(side.integer(1, kMaxWidth));
    if (!stored_bytes("U8", shape_) || codes.stored->bytes < ceil_div<int64_t>(element_count(shape_), 2)) {
      refuse_part(codes, fmt::format("is too small for the shape {}", format_shape(shape_)));
    }
    block_ = state["blocksize"].integer(1, kMaxWidth);
    if (block_ % kGroup != 0) state["blocksize"].reject("it must be a multiple of 64; use the model's bf16 release");
    nested_ = state["nested_blocksize"].is_set();

    const auto add = [&](const char* suffix, int64_t count, bool floats) {
      return parts_.emplace_back(holding(companion(codes, codes.stored->name + suffix, find), count, floats));
    };
    const int64_t blocks = ceil_div(element_count(shape_), block_);
    scales_ = add(".absmax", blocks, !nested_);
    check_table(add(".quant_map", 16, true));
    parts_.push_back(state_part);
    if (!nested_) return;
    nested_block_ = state["nested_blocksize"].integer(1, kMaxWidth);
    offset_ = static_cast<float>(state["nested_offset"].number());
    nested_scales_ = add(".nested_absmax", ceil_div(blocks, nested_block_), true);
    nested_table_ = add(".nested_quant_map", 256, true);
  }

 private:
  static Json read_state(const ShardTensor& part) {
    if (part.stored->bytes > kMiB) refuse_part(part, "is too large for a quantisation state");
    std::string text(part.stored->bytes, ' ');
    part.file->read_bytes(*part.stored, 0, std::as_writable_bytes(std::span(text)));
    return Json::parse(text, fmt::format("{}: tensor {}", part.file->path().string(), part.stored->name));
  }

  static void check_table(const ShardTensor& part) {
    const std::vector<float> table = floats_of(part, 0, 15);
    for (uint32_t code = 0; code < table.size(); ++code) {
      if (table[code] != nf4_value(code)) refuse_part(part, "is not the table of nf4");
    }
  }

  std::vector<float> nested_scales(int64_t first, int64_t last) const {
    std::vector<uint8_t> codes(last + 1 - first);
    scales_.file->read_bytes(*scales_.stored, first, std::as_writable_bytes(std::span(codes)));
    const std::vector<float> table = floats_of(nested_table_, 0, 255);
    const std::vector<float> outer = floats_of(nested_scales_, first / nested_block_, last / nested_block_);
    std::vector<float> scales(codes.size());
    for (int64_t i = 0; i < std::ssize(codes); ++i) {
      scales[i] = table[codes[i]] * outer[(first + i) / nested_block_ - first / nested_block_] + offset_;
    }
    return scales;
  }

  void read_scales(int64_t first, int64_t count, std::byte* out) const override {
    const int64_t sharing = block_ / kGroup;
    const int64_t low = first / sharing;
    const int64_t high = (first + count - 1) / sharing;
    const std::vector<float> scales = nested_ ? nested_scales(low, high) : floats_of(scales_, low, high);
    for (int64_t i = 0; i < count; ++i) {
      std::memcpy(out + i * sizeof(float), &scales[(first + i) / sharing - low], sizeof(float));
    }
  }

  int64_t block_ = 0;
  bool nested_ = false;
  int64_t nested_block_ = 0;
  float offset_ = 0;
  ShardTensor scales_{};
  ShardTensor nested_scales_{};
  ShardTensor nested_table_{};
};

// A matrix, or one for each expert, with a scale for each box of it or one for the whole.
class Fp8Tensor final : public QuantisedTensor {
 public:
  Fp8Tensor(const ShardTensor& codes, const Quantization& scheme, const FindTensor& find)
      : QuantisedTensor(Codes::kFp8, codes) {
    const std::string& name = codes.stored->name;
    shape_ = codes.stored->shape;
    if (shape_.size() < 2 || element_count(shape_) == 0) refuse_part(codes, "is no matrix");
    rows_ = shape_[shape_.size() - 2];
    cols_ = shape_.back();
    // Both names are for the factor that gives the values. The shorter is that of folders made for vLLM.
    const ShardTensor scales = companion(codes, name + (find(name + "_scale") ? "_scale" : "_scale_inv"), find);
    // Such folders name no block where they have none, and transformers takes that for its usual one.
    const bool has_boxes =
        scheme.block_cols > 0 && element_count(scales.stored->shape) != element_count(shape_) / (rows_ * cols_);
    box_rows_ = has_boxes ? scheme.block_rows : rows_;
    box_cols_ = has_boxes ? scheme.block_cols : cols_;
    if ((has_boxes ? cols_ : rows_ * cols_) % kGroup != 0) {
      refuse_part(codes, fmt::format("cannot be cut into runs of {} that have one scale", kGroup));
    }
    parts_.push_back(holding(scales, box_of(element_count(shape_) - 1) + 1, true));
    // These are for activations, which stay wide here.
    const std::string module = name.ends_with(".weight") ? name.substr(0, name.rfind('.') + 1) : name + "_";
    for (const char* suffix : {"activation_scale", "input_scale"}) {
      if (const std::optional<ShardTensor> part = find(module + suffix)) parts_.push_back(*part);
    }
  }

 private:
  int64_t box_of(int64_t element) const {
    const int64_t row = element / cols_;
    const int64_t box_row = row / rows_ * ceil_div(rows_, box_rows_) + row % rows_ / box_rows_;
    return box_row * ceil_div(cols_, box_cols_) + element % cols_ / box_cols_;
  }

  void read_scales(int64_t first, int64_t count, std::byte* out) const override {
    const int64_t low = box_of(first * kGroup / cols_ * cols_);
    const std::vector<float> scales = floats_of(parts_[1], low, box_of(round_up((first + count) * kGroup, cols_) - 1));
    for (int64_t i = 0; i < count; ++i) {
      std::memcpy(out + i * sizeof(float), &scales[box_of((first + i) * kGroup) - low], sizeof(float));
    }
  }

  int64_t rows_ = 0;
  int64_t cols_ = 0;
  int64_t box_rows_ = 0;
  int64_t box_cols_ = 0;
};

// The codes' last two sides are the groups of a row and a group's bytes.
class Mxfp4Tensor final : public QuantisedTensor {
 public:
  Mxfp4Tensor(const ShardTensor& codes, const ShardTensor& scales) : QuantisedTensor(Codes::kMxfp4, codes) {
    constexpr int64_t kElements = Coded<Codes::kMxfp4>::kGroup;
    shape_ = codes.stored->shape;
    if (codes.stored->type != "U8" || shape_.size() < 2 || shape_.back() != kElements / 2) {
      refuse_part(codes, "should be bytes in runs of 16");
    }
    shape_.pop_back();
    parts_.push_back(holding(scales, element_count(shape_), false));
    shape_.back() *= kElements;
  }

 private:
  void read_scales(int64_t first, int64_t count, std::byte* out) const override {
    parts_[1].file->read_bytes(*parts_[1].stored, first, std::span(out, count));
  }
};

}  // namespace

std::shared_ptr<const QuantisedTensor> find_quantised(const std::string& name, const Quantization& scheme,
                                                      const FindTensor& find) {
  if (scheme.codes == Codes::kPlain) return nullptr;
  const std::optional<ShardTensor> codes = find(scheme.codes == Codes::kMxfp4 ? name + "_blocks" : name);
  if (!codes) return nullptr;
  if (scheme.codes == Codes::kMxfp4) {
    return std::make_shared<Mxfp4Tensor>(*codes, companion(*codes, name + "_scales", find));
  }
  if (scheme.codes == Codes::kFp8) {
    return codes->stored->type == "F8_E4M3" ? std::make_shared<Fp8Tensor>(*codes, scheme, find) : nullptr;
  }
  // The codes may be stored under any type, so only their state tells.
  const std::optional<ShardTensor> state = find(name + ".quant_state.bitsandbytes__nf4");
  return state ? std::make_shared<Nf4Tensor>(*codes, *state, find) : nullptr;
}

}  // namespace spillway

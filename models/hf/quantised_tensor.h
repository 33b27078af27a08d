#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "models/hf/quantization.h"
#include "models/hf/shards.h"

namespace spillway {

// A tensor that a folder stores as codes and scales, in several of its own. Several threads may read at once.
class QuantisedTensor {
 public:
  virtual ~QuantisedTensor() = default;

  Codes codes() const { return codes_; }
  const Shape& shape() const { return shape_; }                     // Of its values, in the order of the codes.
  const std::vector<ShardTensor>& parts() const { return parts_; }  // The codes come first.

  // The folder's own codes and scales, so `out` must ask for those. `first` starts a group.
  void read_codes(int64_t first, const CodeRun& out) const;

  // Rounded to the nearest of `type`.
  void read(int64_t first, DType type, std::span<float> out) const;

 protected:
  QuantisedTensor(Codes codes, const ShardTensor& stored) : codes_(codes), parts_{stored} {}

  // Those of the groups from `first` on, as an Encoding has them.
  virtual void read_scales(int64_t first, int64_t count, std::byte* out) const = 0;

  Codes codes_;
  Shape shape_;
  std::vector<ShardTensor> parts_;
};

using FindTensor = std::function<std::optional<ShardTensor>(const std::string& name)>;

// Null if there is no such tensor, or it is not quantised. Refuses one whose parts are missing or do not fit.
std::shared_ptr<const QuantisedTensor> find_quantised(const std::string& name, const Quantization& scheme,
                                                      const FindTensor& find);

}  // namespace spillway

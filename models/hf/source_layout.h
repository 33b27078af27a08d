#pragma once

#include <map>
#include <memory>
#include <string>
#include <vector>

#include "models/hf/export.h"
#include "models/hf/quantised_tensor.h"

namespace spillway {

// An export's tensors as the source had them: under its names, with experts fused and turned as they were, and with
// the unused ones that it quantised as values. Only one thread reads it, and it holds one expert's matrix at most.
class SourceLayout final : public TensorSource {
 public:
  // `values` are those of the graph's tensors, and must outlive it. They may be null if nothing is read.
  SourceLayout(const Json& config, const ExportedTensors& tensors, const TensorSource* values);

  const ExportedTensors& tensors() const { return tensors_; }
  void read(const std::string& name, int64_t first, std::span<float> out) const override;

 private:
  // Tensors of the graph of one shape, one after another.
  struct Joined {
    std::vector<std::string> parts;
    Shape part_shape;
    bool transposed = false;
  };

  void add_model(const ExportedTensors& given, const TensorNames& names);
  void add_unused(const ExportedTensors& given, const Quantization& scheme);
  const std::vector<float>& whole(const std::string& part, int64_t elements) const;

  const TensorSource* values_;
  ExportedTensors tensors_;
  std::map<std::string, Joined> joined_;
  std::map<std::string, std::shared_ptr<const QuantisedTensor>> quantised_;
  mutable std::string held_name_;
  mutable std::vector<float> held_;
};

}  // namespace spillway

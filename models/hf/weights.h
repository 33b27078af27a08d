#pragma once

#include <filesystem>
#include <span>
#include <string>
#include <unordered_map>
#include <vector>

#include "models/hf/shards.h"
#include "models/hf/tensor_names.h"
#include "runtime/base/dtype.h"
#include "runtime/base/error.h"
#include "runtime/base/tensor_source.h"
#include "runtime/io/json.h"

namespace spillway {

// The weights of a Hugging Face folder, by the names that the model wants. The files stay open, so they may be moved or
// deleted. Reading one that has been written to since fails.
class WeightFiles : public TensorSource {
 public:
  struct Place {
    ShardTensor tensor;
    DType type = DType::kFp32;
    int64_t first = 0;  // An expert's matrix may be part of a larger tensor.
  };

  // Refuses unless every wanted tensor is there, whole, with its shape and a type that can be trained. Tensors and
  // files that are not used go to `notify`. With tied embeddings `wanted` does not hold the head.
  WeightFiles(Shards shards, std::vector<TensorInfo> wanted, const TensorNames& names, const Notify& notify);
  // Those of the model that the config describes.
  WeightFiles(const std::filesystem::path& folder, const Json& config, const Notify& notify);

  const std::vector<TensorInfo>& tensors() const { return wanted_; }
  const Place& place_of(const std::string& name) const;
  DType type_of(const std::string& name) const { return place_of(name).type; }
  DType stored_type() const { return stored_type_; }  // Of most of the wanted elements.

  // By name. Further copies of a wanted tensor are not among them, since they would not follow its training.
  const std::vector<ShardTensor>& unused() const { return unused_; }

  void read(const std::string& name, int64_t first, std::span<float> out) const override;

 private:
  void open(const TensorNames& names, const Notify& notify);
  void find_unused(const TensorNames& names);

  Shards shards_;
  std::vector<TensorInfo> wanted_;
  std::unordered_map<std::string, Place> places_;
  std::vector<ShardTensor> unused_;
  DType stored_type_ = DType::kFp32;
};

}  // namespace spillway

#pragma once

#include <filesystem>
#include <span>
#include <string>
#include <unordered_map>
#include <vector>

#include "models/hf/shards.h"
#include "runtime/base/dtype.h"
#include "runtime/base/error.h"
#include "runtime/base/tensor_source.h"

namespace spillway {

// The weights of a Hugging Face folder, by the names that the model wants.
class WeightFiles : public TensorSource {
 public:
  // Refuses unless every wanted tensor is there, whole, with its shape and a type that can be trained. Tensors and
  // files that are not used go to `notify`. With tied embeddings `wanted` does not hold the head.
  WeightFiles(const std::filesystem::path& folder, const std::vector<TensorInfo>& wanted, bool tied_embeddings,
              const Notify& notify);

  // The type of most of the wanted elements.
  DType stored_type() const { return stored_type_; }

  void read(const std::string& name, int64_t first, std::span<float> out) const override;

 private:
  struct Place {
    ShardTensor tensor;
    int64_t first = 0;  // An expert's matrix may be part of a larger tensor.
  };

  Shards shards_;
  std::unordered_map<std::string, Place> tensors_;
  DType stored_type_ = DType::kFp32;
};

}  // namespace spillway

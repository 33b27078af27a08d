#pragma once

#include <filesystem>
#include <memory>
#include <span>
#include <string>
#include <unordered_map>
#include <vector>

#include "models/hf/quantised_tensor.h"
#include "models/hf/shards.h"
#include "models/hf/stored_names.h"
#include "models/hf/tensor_names.h"
#include "models/hf/transposed_reader.h"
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
    ShardTensor tensor;         // Of a quantised one, its codes.
    DType type = DType::kFp32;  // A quantised one's values are rounded to that of the folder's other tensors.
    int64_t first = 0;          // An expert's matrix may be part of a larger tensor,
    bool transposed = false;    // and stored with its sides exchanged.
    std::shared_ptr<const QuantisedTensor> quantised;
  };

  // Refuses unless every wanted tensor is there, whole, with its shape and a type that can be trained. Tensors and
  // files that are not used go to `notify`. With tied embeddings `wanted` does not hold the head.
  WeightFiles(Shards shards, std::vector<TensorInfo> wanted, const TensorNames& names, const Notify& notify,
              const Quantization& scheme = {});
  // Those of the model that the config describes.
  WeightFiles(const std::filesystem::path& folder, const Json& config, const Notify& notify);

  const std::vector<TensorInfo>& tensors() const { return wanted_; }
  const Place& place_of(const std::string& name) const;
  DType type_of(const std::string& name) const { return place_of(name).type; }
  DType stored_type() const { return stored_type_; }  // Of most of the wanted elements.

  Codes codes_of(const std::string& name) const;

  // For exports. Empty for a family whose exports have the graph's names.
  const StoredNames& stored_names() const { return stored_names_; }

  // By name. Further copies of a wanted tensor are not among them, since they would not follow its training.
  const std::vector<ShardTensor>& unused() const { return unused_; }

  void read(const std::string& name, int64_t first, std::span<float> out) const override;
  void read_codes(const std::string& name, int64_t first, const CodeRun& out) const override;

 private:
  void open(const TensorNames& names, const Quantization& scheme, const Notify& notify);
  void choose_stored_type();
  void find_unused(const TensorNames& names, const Notify& notify);

  Shards shards_;
  std::vector<TensorInfo> wanted_;
  std::unordered_map<std::string, Place> places_;
  std::vector<ShardTensor> unused_;
  DType stored_type_ = DType::kFp32;
  StoredNames stored_names_;
  std::unique_ptr<TransposedReader> transposed_ = std::make_unique<TransposedReader>();
};

}  // namespace spillway

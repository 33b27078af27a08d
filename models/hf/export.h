#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <vector>

#include "models/hf/model_files.h"
#include "models/hf/shards.h"
#include "models/hf/stored_names.h"
#include "runtime/base/dtype.h"
#include "runtime/base/tensor_source.h"

namespace spillway {

constexpr int64_t kDefaultShardBytes = 5'000'000'000;

// All that decides an export's weight files, but for the values of the model's tensors.
struct ExportedTensors {
  std::vector<TensorInfo> model;
  DType type = DType::kFp32;
  std::map<std::string, DType> other_types;  // Of the tensors that do not have `type`.
  std::vector<ShardTensor> unused;           // They pass through. Only F32, BF16 and F16 are ever converted.
  uint64_t seed = 0;
  int64_t max_shard_bytes = kDefaultShardBytes;
  StoredNames stored_names;

  std::vector<StoredTensor> as_stored() const;
  int64_t bytes() const;
};

// Refuses what export_model would refuse, and writes nothing: call it before a long run. `out` must be new, empty or a
// model folder other than the source, on a disk with room for the export beside what it holds.
void check_export(const ModelFiles& files, const std::filesystem::path& out, const ExportedTensors& tensors);

// Writes a folder that transformers 4 and 5 load. An earlier export at `out` is replaced whole or not at all, and files
// that the user added to it are kept. `values` is read on the calling thread, tensor by tensor, in ascending pieces of
// up to 8 MiB; two such pieces, and one expert's matrix if it is stored transposed, are all the memory that the weights
// take. Nothing in it is quantised.
//
// A value that its type cannot hold is rounded up or down so that the mean is kept, by a random number that follows
// from the seed, the tensor's name and the index. Rounding to the nearest would erase most of a short run's changes.
void export_model(const ModelFiles& files, const std::filesystem::path& out, const ExportedTensors& tensors,
                  const TensorSource& values);

}  // namespace spillway

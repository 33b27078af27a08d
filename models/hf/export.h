#pragma once

#include <cstdint>
#include <filesystem>
#include <vector>

#include "runtime/base/dtype.h"
#include "runtime/base/tensor_source.h"

namespace spillway {

constexpr int64_t kDefaultShardBytes = 5'000'000'000;

// The type that config.json gives the weights; fp32 if it names none.
DType configured_dtype(const std::filesystem::path& folder);

// Refuses what export_model would refuse, and writes nothing: call it before a long run. `out` must be new, empty or a
// model folder other than the source, on a disk with room for the export beside what it holds.
void check_export(const std::filesystem::path& source_folder, const std::filesystem::path& out,
                  const std::vector<TensorInfo>& tensors, DType type);

// Writes a folder that transformers 4 and 5 load: the tensors as `type`, with the source's config, generation config,
// tokenizer and chat templates. An earlier export at `out` is replaced whole or not at all, and files that the user
// added to it are kept. `values` is read on the calling thread, tensor by tensor, in ascending pieces of up to 8 MiB;
// two such pieces are all the memory that the weights take.
void export_model(const std::filesystem::path& source_folder, const std::filesystem::path& out,
                  const std::vector<TensorInfo>& tensors, const TensorSource& values, DType type,
                  int64_t max_shard_bytes = kDefaultShardBytes);

}  // namespace spillway

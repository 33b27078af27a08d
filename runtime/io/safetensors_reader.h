#pragma once

#include <filesystem>
#include <span>
#include <string>
#include <unordered_map>
#include <vector>

#include "runtime/base/tensor_source.h"
#include "runtime/io/file.h"
#include "runtime/io/safetensors.h"

namespace spillway {

// One safetensors file. Opening it checks the whole header against the file's size, and refuses what is wrong. It is
// read and never mapped, so its pages do not count against the process. Several threads may read at once. Reading
// fails once the file has been written to, since old and new values would mix.
class SafetensorsReader : public TensorSource {
 public:
  explicit SafetensorsReader(const std::filesystem::path& path);

  // Takes the file as it is now, for one that this process opened first and filled afterwards.
  void accept_changes() { modified_ = file_.modified_nanoseconds(); }

  const std::filesystem::path& path() const { return file_.path(); }
  const std::vector<StoredTensor>& tensors() const { return tensors_; }  // In the order of their bytes.
  const StoredMetadata& metadata() const { return metadata_; }
  const StoredTensor* find(const std::string& name) const;  // Null if there is none.

  // For tensors stored as F32, BF16 or F16.
  void read(const std::string& name, int64_t first, std::span<float> out) const override;
  void read(const StoredTensor& tensor, int64_t first, std::span<float> out) const;
  std::vector<float> read_all(const std::string& name) const;

  // For any type. `offset` counts from the tensor's first byte.
  void read_bytes(const StoredTensor& tensor, int64_t offset, std::span<std::byte> out) const;

 private:
  const StoredTensor& at(const std::string& name) const;

  File file_;
  int64_t modified_;
  std::vector<StoredTensor> tensors_;
  std::unordered_map<std::string, size_t> positions_;
  StoredMetadata metadata_;
};

}  // namespace spillway

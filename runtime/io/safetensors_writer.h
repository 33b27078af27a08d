#pragma once

#include <atomic>
#include <filesystem>
#include <span>
#include <string>
#include <unordered_map>
#include <vector>

#include "runtime/io/file.h"
#include "runtime/io/safetensors_reader.h"

namespace spillway {

// Streams one safetensors file: the header at once, then pieces in any order and from any threads, each byte once.
// The file has its full size from the start, so write it where nobody looks until it is finished (see replace.h).
class SafetensorsWriter {
 public:
  // Tensors keep their order, but wider types go first so that each is aligned.
  SafetensorsWriter(const std::filesystem::path& path, std::vector<StoredTensor> tensors,
                    const StoredMetadata& metadata = {});

  // Rounds to the tensor's type, which is F32, BF16 or F16. `first` counts elements.
  void write(const std::string& name, int64_t first, std::span<const float> values);

  // For any type. `offset` counts from the tensor's first byte.
  void write_bytes(const std::string& name, int64_t offset, std::span<const std::byte> bytes);

  // The whole of a tensor that has this name, type and shape in both files.
  void copy(const SafetensorsReader& from, const StoredTensor& tensor);

  // Fails if a tensor did not get all its bytes, and makes the file durable.
  void finish();

 private:
  struct Slot {
    StoredTensor tensor;
    std::atomic<int64_t> written = 0;
  };

  Slot& slot_of(const std::string& name);
  // The tensor must hold `count` items of `width` bytes from item `first` on.
  void check_range(const Slot& slot, int64_t first, int64_t count, int64_t width) const;

  File file_;
  std::unordered_map<std::string, Slot> slots_;
};

}  // namespace spillway

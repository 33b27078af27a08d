#pragma once

#include <functional>
#include <string>
#include <vector>

#include "models/adapters/peft.h"
#include "models/adapters/targets.h"
#include "runtime/io/safetensors_writer.h"

namespace spillway {

// An adapter's tensors and config in PEFT's own form.
class PeftContents {
 public:
  explicit PeftContents(const TrainedAdapter& adapter);  // It must outlive this.

  std::string config() const;
  void write_weights(const std::filesystem::path& file) const;

 private:
  struct Entry {
    StoredTensor stored;
    std::function<void(SafetensorsWriter&, const std::string& name)> write;
  };

  std::vector<float> values_of(const std::string& tensor, int64_t first, int64_t count) const;
  void add(const std::string& name, Shape shape, decltype(Entry::write) write);
  void add_copy(const std::string& name, const TensorInfo& tensor);
  void add_experts(const std::string& stem, const std::vector<AdapterPair>& experts);
  void add_token_rows(const std::string& table, const TensorInfo& changes);
  void add_tied_head();
  bool trains_tied_tables() const;

  const TrainedAdapter& adapter_;
  std::vector<Entry> entries_;
};

}  // namespace spillway

#pragma once

#include <map>
#include <memory>

#include "chunks/checkpoint/rank_state.h"
#include "chunks/checkpoint/reader.h"
#include "optim/session/source_model.h"

namespace spillway {

// What an export needs and a session does not hold: the frozen tensors that its working type rounds, as they were
// stored, and the tensors that the model does not use. Usually there are none. Copies share their files.
class StoredTensors {
 public:
  // Frozen tensors come from `start`, the checkpoint that the session was loaded from, if there is one.
  StoredTensors(const Graph& graph, const SourceModel::Weights& weights,
                const std::shared_ptr<const CheckpointReader>& start);

  const std::vector<ShardTensor>& unused() const { return unused_; }
  int64_t unused_bytes() const;
  int64_t bytes() const;        // Of all.
  int64_t wider_bytes() const;  // That the frozen ones take beyond what they would in the working type.

  // From then on they are read from one file on that folder's disk, which has no name, so nothing can change it.
  void copy_to_disk_of(const std::filesystem::path& folder);

  // `session`, but for these frozen tensors. Both must outlive the result.
  std::unique_ptr<TensorSource> over(const TensorSource& session) const;

  // The state with these frozen tensors in the place of their rounded copies. One rank writes them, whole.
  RankState in_checkpoint(RankState state, bool writes_them) const;

 private:
  struct Frozen {
    Shape shape;
    DType type = DType::kFp32;
    std::shared_ptr<const TensorSource> source;
  };

  class Overlay;

  DType working_;
  std::map<std::string, Frozen> frozen_;
  std::vector<ShardTensor> unused_;
  std::shared_ptr<const void> unused_owner_;
};

// Whether the checkpoint has the source's values of the tensor, or those rounded to a 16-bit type.
bool has_values_of(const CheckpointReader& checkpoint, const TensorSource& source, const TensorInfo& tensor);

}  // namespace spillway

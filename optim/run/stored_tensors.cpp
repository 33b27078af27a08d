#include "optim/run/stored_tensors.h"

#include <algorithm>
#include <atomic>
#include <random>

#include "runtime/host/parallel.h"
#include "runtime/io/safetensors_writer.h"

namespace spillway {
namespace {

namespace fs = std::filesystem;

bool holds(DType container, DType type) { return container == type || container == DType::kFp32; }

class CheckpointWeights final : public TensorSource {
 public:
  explicit CheckpointWeights(std::shared_ptr<const CheckpointReader> checkpoint) : checkpoint_(std::move(checkpoint)) {}
  void read(const std::string& name, int64_t first, std::span<float> out) const override {
    checkpoint_->read(Field::kWeight, name, first, out);
  }

 private:
  std::shared_ptr<const CheckpointReader> checkpoint_;
};

std::map<std::string, DType> saved_types(const CheckpointReader* checkpoint) {
  std::map<std::string, DType> types;
  if (checkpoint == nullptr) return types;
  for (const SavedPiece& saved : checkpoint->manifest().pieces) {
    if (saved.held.field == Field::kWeight) types[saved.held.tensor] = saved.held.type;
  }
  return types;
}

}  // namespace

bool has_values_of(const CheckpointReader& checkpoint, const TensorSource& source, const TensorInfo& tensor) {
  std::atomic<bool> same = true;
  parallel_blocks(element_count(tensor.shape), 512 * kKiB, [&](int64_t begin, int64_t end) {
    if (!same) return;
    std::vector<float> saved(end - begin);
    std::vector<float> stored(end - begin);
    checkpoint.read(Field::kWeight, tensor.name, begin, saved);
    source.read(tensor.name, begin, stored);
    const auto is_copy = [](float copy, float value) {
      return copy == value || copy == widen(narrow<Bf16>(value)) || copy == widen(narrow<Fp16>(value));
    };
    if (!std::ranges::equal(saved, stored, is_copy)) same = false;
  });
  return same;
}

class StoredTensors::Overlay final : public TensorSource {
 public:
  Overlay(const StoredTensors& stored, const TensorSource& session) : stored_(stored), session_(session) {}
  void read(const std::string& name, int64_t first, std::span<float> out) const override {
    const auto frozen = stored_.frozen_.find(name);
    (frozen == stored_.frozen_.end() ? session_ : *frozen->second.source).read(name, first, out);
  }

 private:
  const StoredTensors& stored_;
  const TensorSource& session_;
};

StoredTensors::StoredTensors(const Graph& graph, const SourceModel::Weights& weights,
                             const std::shared_ptr<const CheckpointReader>& start)
    : working_(graph.type()), unused_owner_(weights.files) {
  if (weights.files) unused_ = weights.files->unused();
  const std::map<std::string, DType> saved = saved_types(start.get());
  const auto in_start = std::make_shared<CheckpointWeights>(start);
  for (const Parameter& parameter : graph.parameters()) {
    if (parameter.trainable || !parameter.encoding.is_plain()) continue;
    for (const TensorInfo& tensor : parameter.parts) {
      const bool in_files = weights.files && !is_adapter(tensor.name);
      const Frozen stored{tensor.shape, in_files ? weights.type_of(tensor.name) : working_, weights.source};
      if (!start) {
        if (!holds(working_, stored.type)) frozen_[tensor.name] = stored;
      } else if (in_files && !holds(saved.at(tensor.name), stored.type) &&
                 has_values_of(*start, *weights.source, tensor)) {
        frozen_[tensor.name] = stored;  // The first release saved the rounded copy.
      } else if (!holds(working_, saved.at(tensor.name))) {
        frozen_[tensor.name] = {tensor.shape, saved.at(tensor.name), in_start};
      }
    }
  }
}

int64_t StoredTensors::unused_bytes() const {
  int64_t total = 0;
  for (const ShardTensor& tensor : unused_) total += tensor.stored->bytes;
  return total;
}

int64_t StoredTensors::bytes() const {
  int64_t total = unused_bytes();
  for (const auto& [name, tensor] : frozen_) total += element_count(tensor.shape) * size_of(tensor.type);
  return total;
}

int64_t StoredTensors::wider_bytes() const {
  int64_t total = 0;
  for (const auto& [name, tensor] : frozen_)
    total += element_count(tensor.shape) * (size_of(tensor.type) - size_of(working_));
  return total;
}

void StoredTensors::copy_to_disk_of(const fs::path& folder) {
  std::vector<StoredTensor> all;
  for (const auto& [name, tensor] : frozen_) all.push_back({name, stored_name_of(tensor.type), tensor.shape});
  for (const ShardTensor& tensor : unused_) all.push_back(*tensor.stored);
  if (all.empty()) return;

  // The name goes before the content comes, so that a killed run leaves nothing large.
  const fs::path path = folder / fmt::format(".stored.spillway-{:08x}", std::random_device()());
  SafetensorsWriter writer(path, all);
  const auto copy = std::make_shared<SafetensorsReader>(path);
  fs::remove(path);
  std::vector<float> piece;
  for (const auto& [name, tensor] : frozen_) {
    for (int64_t first = 0; first < element_count(tensor.shape); first += std::ssize(piece)) {
      piece.resize(std::min(kMiB, element_count(tensor.shape) - first));
      tensor.source->read(name, first, piece);
      writer.write(name, first, piece);
    }
  }
  for (const ShardTensor& tensor : unused_) writer.copy(*tensor.file, *tensor.stored);
  writer.finish();
  copy->accept_changes();

  for (auto& [name, tensor] : frozen_) tensor.source = copy;
  for (ShardTensor& tensor : unused_) tensor = {copy.get(), copy->find(tensor.stored->name)};
  unused_owner_ = copy;
}

std::unique_ptr<TensorSource> StoredTensors::over(const TensorSource& session) const {
  return std::make_unique<Overlay>(*this, session);
}

RankState StoredTensors::in_checkpoint(RankState state, bool writes_them) const {
  if (frozen_.empty()) return state;
  RankState exact{.tensors = state.tensors};
  std::vector<size_t> of_session;
  for (size_t index = 0; index < state.pieces.size(); ++index) {
    if (frozen_.contains(state.pieces[index].tensor)) continue;
    exact.pieces.push_back(state.pieces[index]);
    of_session.push_back(index);
  }
  std::vector<std::pair<std::string, Frozen>> stored;
  if (writes_them) stored.assign(frozen_.begin(), frozen_.end());
  for (const auto& [name, tensor] : stored)
    exact.pieces.push_back({name, Field::kWeight, tensor.type, Piece::whole(tensor.shape)});
  exact.constant_pieces = stored.size();
  exact.read = [session = std::move(state.read), of_session, stored](size_t piece, int64_t first,
                                                                     std::span<float> out) {
    if (piece < of_session.size()) return session(of_session[piece], first, out);
    const auto& [name, tensor] = stored[piece - of_session.size()];
    tensor.source->read(name, first, out);
  };
  return exact;
}

}  // namespace spillway

#pragma once

#include <optional>

#include "chunks/checkpoint/reader.h"
#include "models/adapters/peft_adapter.h"
#include "optim/session/blueprint.h"

namespace spillway {

// Gives a session its tensors: the model's, those of --init-from, or a checkpoint's. Under LoRA the last two give only
// the adapter, and the base always comes from the model.
class Loader {
 public:
  // Both must outlive it.
  Loader(const Blueprint& blueprint, const SourceModel::Weights& weights);

  // Both refuse a checkpoint that does not go with the model. No flag allows either difference.
  void check_base(const CheckpointReader& checkpoint) const;
  void check_tensors(const CheckpointReader& checkpoint) const;

  // Throws DamagedCheckpoint on all ranks if any finds damage.
  void load(const CheckpointReader& checkpoint, Session& session);

  // Opens and checks --init-from, if it was given. Call it before load_start().
  void open_start();
  // Returns the checkpoint that it took, if any, and closes what it opened.
  std::filesystem::path load_start(Session& session);

 private:
  void load_base(Session& session);

  const Blueprint& blueprint_;
  const SourceModel::Weights& weights_;
  Lora lora_;
  bool has_base_ = false;
  std::optional<CheckpointReader> checkpoint_;
  std::optional<PeftAdapter> adapter_;
};

// Both tell different states apart, wherever their files lie. The second is for what --init-from names.
std::string identity_of(const CheckpointReader& checkpoint);
std::string identity_of_start(const std::filesystem::path& folder);

}  // namespace spillway

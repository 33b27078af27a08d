#include "optim/run/loader.h"

#include <algorithm>
#include <utility>

#include "chunks/checkpoint/series.h"
#include "models/adapters/targets.h"
#include "optim/run/base_model.h"
#include "optim/run/stored_tensors.h"
#include "optim/session/lora_settings.h"
#include "runtime/base/hash.h"
#include "runtime/ranks/together.h"

namespace spillway {
namespace {

// The same tensors under another scale are another model.
void require_scales(const Lora& started, const Lora& run, const Blueprint& blueprint) {
  for (const AdapterPair& pair : adapter_pairs(blueprint.step().graph().tensors())) {
    const std::optional<LowRank> theirs = started.adapter_of(pair.projection);
    if (!theirs || theirs->scale == run.adapter_of(pair.projection).value().scale) continue;
    refuse("this run would scale the adapter of {} otherwise than {} does; leave out the --lora-* flags",
           pair.projection, blueprint.options().init_from.string());
  }
}

}  // namespace

Loader::Loader(const Blueprint& blueprint, const SourceModel::Weights& weights)
    : blueprint_(blueprint), weights_(weights), lora_(blueprint.model().lora(blueprint.options())) {}

void Loader::check_base(const CheckpointReader& checkpoint) const {
  if (lora_.rank == 0 || !has_adapter(checkpoint.record())) return;
  const AdapterBase theirs = recorded_base(checkpoint.record());
  const AdapterBase ours = base_of(blueprint_.model(), blueprint_.options(), weights_);
  if (theirs.codes == ours.codes) {
    if (theirs.tensors == ours.tensors) return;
    // One of version 1 holds its base, and may lack the fingerprint.
    const auto is_ours = [&](const TensorInfo& tensor) {
      return checkpoint.has(Field::kWeight, tensor.name) && has_values_of(checkpoint, *weights_.source, tensor);
    };
    if (!checkpoint.record().without_base &&
        std::ranges::all_of(without_adapters(blueprint_.step().graph().tensors()), is_ours)) {
      return;
    }
  }
  refuse_other_base(checkpoint.folder(), theirs, blueprint_.options().model, ours,
                    ", or export it with --adapter and start a new run with --init-from that and --allow-change model");
}

void Loader::check_tensors(const CheckpointReader& checkpoint) const {
  std::vector<TensorInfo> tensors = blueprint_.step().graph().tensors();
  if (checkpoint.record().without_base && lora_.rank > 0)
    std::erase_if(tensors, [&](const TensorInfo& tensor) { return !lora_.owns(tensor.name); });
  checkpoint.require_tensors(tensors);
}

void Loader::load_base(Session& session) {
  if (lora_.rank == 0 || std::exchange(has_base_, true)) return;
  session.state().load(Field::kWeight, *weights_.source, [&](const std::string& name) { return !lora_.owns(name); });
}

// Each rank reads only its own pieces, so damage that one finds must stop them all.
void Loader::load(const CheckpointReader& checkpoint, Session& session) {
  load_base(session);
  std::string found;
  try {
    load_checkpoint(checkpoint, session.state(),
                    [&](const std::string& name) { return lora_.rank == 0 || lora_.owns(name); });
  } catch (const DamagedCheckpoint& damage) {
    found = damage.what();
  }
  for (const std::string& damage : session.world().all_gather(found)) {
    if (!damage.empty()) throw DamagedCheckpoint(damage);
  }
}

void Loader::open_start() {
  const Settings& options = blueprint_.options();
  if (options.init_from.empty()) return;
  if (!is_peft_adapter(options.init_from)) {
    check_base(checkpoint_.emplace(find_checkpoint(options.init_from), kWeightsOnly));
    check_tensors(*checkpoint_);
    return require_scales(trained_adapter(checkpoint_->record().settings), lora_, blueprint_);
  }
  const AdapterBase theirs = base_named_by(options.init_from);
  const AdapterBase ours = base_of(blueprint_.model(), options, weights_);
  const bool differs = theirs.tensors != ours.tensors || theirs.codes != ours.codes;
  if (!theirs.tensors.empty() && differs && std::ranges::count(options.allow_change, kSampledIdentity) == 0) {
    refuse_other_base(options.init_from, theirs, options.model, ours, ", or go on with --allow-change model");
  }
  adapter_.emplace(options.init_from, blueprint_.config())
      .require_fit(blueprint_.step().graph().tensors(), *weights_.source);
  require_scales(adapter_->lora(), lora_, blueprint_);
}

std::filesystem::path Loader::load_start(Session& session) {
  if (checkpoint_) {
    load(*checkpoint_, session);
    std::filesystem::path folder = checkpoint_->folder();
    checkpoint_.reset();  // Open files would hold their disk space after they are deleted.
    return folder;
  }
  load_base(session);
  const auto is_left = [&](const std::string& name) { return lora_.rank == 0 || lora_.owns(name); };
  if (adapter_) {
    const std::unique_ptr<TensorSource> start = adapter_->over(*weights_.source, lora_.tokens);
    fail_together(session.world(), [&] { session.state().load(Field::kWeight, *start, is_left); });
  } else {
    session.state().load(Field::kWeight, *weights_.source, is_left);
  }
  adapter_.reset();
  return {};
}

std::string identity_of(const CheckpointReader& checkpoint) {
  return fmt::format("a checkpoint of step {} (fingerprint {:016x})", checkpoint.record().step,
                     Hash().add(checkpoint.manifest().text()).value());
}

std::string identity_of_start(const std::filesystem::path& folder) {
  if (is_peft_adapter(folder)) return fmt::format("an adapter (fingerprint {:016x})", adapter_fingerprint(folder));
  return identity_of(CheckpointReader(find_checkpoint(folder), {}));
}

}  // namespace spillway

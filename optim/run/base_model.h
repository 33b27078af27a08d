#pragma once

// The frozen model under a LoRA run. Checkpoints and adapters do not hold it, but name it by its content.

#include "chunks/checkpoint/reader.h"
#include "models/adapters/peft.h"
#include "optim/session/source_model.h"

namespace spillway {

AdapterBase base_of(const SourceModel& model, const Settings& settings, const SourceModel::Weights& weights);

bool has_adapter(const RunRecord& record);
void record_base(RunRecord& record, const AdapterBase& base);
AdapterBase recorded_base(const RunRecord& record);

// Refuses since the adapter in `folder` was trained on `theirs`, and `model`, which is `ours`, is another.
[[noreturn]] void refuse_other_base(const std::filesystem::path& folder, const AdapterBase& theirs,
                                    const std::string& model, const AdapterBase& ours, std::string_view or_else = "");

}  // namespace spillway

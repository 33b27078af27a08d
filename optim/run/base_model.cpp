#include "optim/run/base_model.h"

namespace spillway {
namespace {

// Among a checkpoint's settings.
constexpr const char* kName = "lora-base";
constexpr const char* kRevision = "lora-base-revision";
constexpr const char* kTensors = "lora-base-tensors";
constexpr const char* kCodes = "lora-base-dtype";

}  // namespace

AdapterBase base_of(const SourceModel& model, const Settings& settings, const SourceModel::Weights& weights) {
  const std::string codes(settings.base_dtype ? name_of(*settings.base_dtype) : "");
  const std::string precision(name_of(*settings.precision));
  if (!weights.files) return {"", "", fmt::format("random ones from seed {}", settings.seed), codes, precision};
  return {model.name(), model.revision(), weights.identity.at(kTensorsIdentity), codes, precision};
}

bool has_adapter(const RunRecord& record) { return record.settings.contains(kName); }

void record_base(RunRecord& record, const AdapterBase& base) {
  record.without_base = true;
  record.settings[kName] = base.name;
  record.settings[kTensors] = base.tensors;
  if (!base.revision.empty()) record.settings[kRevision] = base.revision;
  if (!base.codes.empty()) record.settings[kCodes] = base.codes;
}

AdapterBase recorded_base(const RunRecord& record) {
  Identity settings = record.settings;
  return {settings[kName], settings[kRevision], settings[kTensors], settings[kCodes], settings["precision"]};
}

void refuse_other_base(const std::filesystem::path& folder, const AdapterBase& theirs, const std::string& model,
                       const AdapterBase& ours, std::string_view or_else) {
  if (theirs.codes != ours.codes && theirs.tensors == ours.tensors) {
    refuse("the adapter in {} was trained {}; do the same{}", folder.string(),
           theirs.codes.empty() ? "without --base-dtype" : "with --base-dtype " + theirs.codes, or_else);
  }
  const std::string base = theirs.name.empty()        ? "its base"
                           : theirs.name == ours.name ? "a copy of its base from before that changed"
                                                      : fmt::format("its base, {},", theirs.name);
  refuse("the adapter in {} was trained on another model than {}, whose tensors are {}{}. Give {} as --model{}",
         folder.string(), model, ours.tensors, theirs.tensors.empty() ? "" : " and not " + theirs.tensors, base,
         or_else);
}

}  // namespace spillway

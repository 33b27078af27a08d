#include "optim/run/run_folder.h"

#include <algorithm>
#include <cstdlib>
#include <nlohmann/json.hpp>
#include <utility>

#include "chunks/checkpoint/reader.h"
#include "models/adapters/peft_adapter.h"
#include "optim/session/setting_table.h"
#include "runtime/base/hash.h"
#include "runtime/io/json.h"
#include "runtime/io/replace.h"

namespace spillway {
namespace {

namespace fs = std::filesystem;

// In the ledger, beside the settings: for each folder of results, a digest of what was written, or one of these.
constexpr const char* kOfUnknownOrigin = "unknown";  // From a release that kept no ledger.
constexpr const char* kBeingWritten = "being written";
constexpr const char* kNotWritten = "not written";

constexpr const char* kLastStep = "last-step";  // Beside the settings of a run that has finished.

std::string ledger_key(const fs::path& result) { return "wrote " + result.filename().string(); }

// Empty if the file is missing, or is something other than settings.
RunSettings read_settings(const fs::path& file) {
  RunSettings settings;
  try {
    const Json recorded = Json::read(file);
    for (const std::string& name : recorded.keys()) settings[name] = recorded[name].text();
  } catch (const Refusal&) {
    return {};
  }
  return settings.contains("model") ? settings : RunSettings{};
}

void write_settings(const fs::path& file, const RunSettings& settings) {
  replace_file(file, nlohmann::json(settings).dump(2, ' ', false, nlohmann::json::error_handler_t::replace) + "\n");
}

// Through links. What cannot be examined may hold something.
bool holds_something(const fs::path& path) {
  std::error_code error;
  return fs::exists(path, error) ? !fs::is_empty(path, error) : static_cast<bool>(error);
}

// Samples of the weights. It tells a folder from another model that was put in its place, and outlasts a copy.
std::string digest_of(const fs::path& folder) {
  constexpr int64_t kSamples = 64;
  constexpr int64_t kSampleBytes = 4096;
  uint64_t digest = 0;
  std::error_code absent;
  for (const fs::directory_entry& entry : fs::directory_iterator(folder, absent)) {
    if (entry.path().extension() != ".safetensors" || !entry.is_regular_file()) continue;
    const File file = File::open(entry);
    std::vector<std::byte> sample(std::min(kSampleBytes, file.size()));
    Hash hash;
    for (int64_t index = 0; index <= kSamples; ++index) {
      file.read((file.size() - std::ssize(sample)) * index / kSamples, sample);
      hash.add(sample);
    }
    digest += hash.value();
  }
  return digest == 0 ? "" : fmt::format("{:016x}", digest);
}

// A folder with no weights has nothing to lose, since an export keeps other files.
bool is_recorded(const RunSettings& known, const fs::path& result) {
  const auto written = known.find(ledger_key(result));
  if (written == known.end()) return false;
  const std::string present = digest_of(result);
  return written->second == kBeingWritten || present.empty() || written->second == present;
}

fs::path set_aside(const fs::path& result) {
  fs::path aside = fs::path(result) += ".kept";
  for (int copy = 2; fs::exists(fs::symlink_status(aside)); ++copy)
    aside = fs::path(result) += fmt::format(".kept-{}", copy);
  fs::rename(result, aside);
  return aside;
}

bool lies_within(const fs::path& inner, const fs::path& outer) {
  return std::ranges::mismatch(outer, inner).in1 == outer.end();
}

}  // namespace

RunSettings whole_request(RunSettings settings, const Settings& options) {
  const RunSettings all = shown_settings(options, Constancy::kFree);
  for (const char* name : {"steps", "epochs", "export-dtype"}) settings[name] = all.at(name);
  return settings;
}

RunFolder::RunFolder(fs::path path, bool overwrite) : path_(std::move(path)), overwrite_(overwrite) {
  if (path_.empty()) refuse("--out is needed: the folder for the run's metrics and results");
}

void RunFolder::claim() {
  std::error_code absent;
  if (!fs::exists(path_, absent)) return;
  if (!fs::is_directory(path_)) refuse("--out {} is a file; name a folder instead", path_.string());
  lock_.emplace(path_);
}

std::vector<int64_t> RunFolder::saved_steps() const {
  return overwrite_ ? std::vector<int64_t>() : checkpoints().steps();
}

bool RunFolder::has_ended() const { return !overwrite_ && !read_settings(finished()).empty(); }

RunSettings RunFolder::earlier_settings() const {
  for (const int64_t step : saved_steps()) {
    try {
      return CheckpointReader(checkpoints().path_of(step), {}).record().settings;
    } catch (const DamagedCheckpoint&) {  // NOLINT(bugprone-empty-catch): the resume says what it passes over.
    }
  }
  return overwrite_ ? RunSettings{} : read_settings(finished());
}

bool RunFolder::holds_finished(const RunSettings& request, bool wants_model) const {
  if (!lock_ || !has_ended()) return false;
  const RunSettings known = read_settings(ledger());
  const bool only_adapter =
      known.contains(ledger_key(final_model())) && known.at(ledger_key(final_model())) == kNotWritten;
  if (!fs::exists(only_adapter ? adapter() : final_model())) return false;
  const RunSettings before = read_settings(finished());
  const std::vector<std::string> changed = changed_settings(before, request);
  if (!changed.empty() && saved_steps().empty()) {
    refuse(
        "{} holds a finished run, where {}, and no checkpoint to go on from; choose another --out, or start afresh "
        "with --overwrite",
        path_.string(), describe_change(changed.front(), before, request));
  }
  const auto is_as_written = [&](const fs::path& result) {
    return !known.contains(ledger_key(result)) || known.at(ledger_key(result)) == digest_of(result);
  };
  if (!changed.empty() || !is_as_written(adapter())) return false;
  if (only_adapter) return !wants_model || saved_steps().empty() || holds_something(final_model());
  return holds_something(final_model()) && is_as_written(final_model());
}

std::vector<fs::path> RunFolder::all_results() const {
  return {finished(), ledger(),     checkpoints().folder(), diverged().folder(), final_model(),
          adapter(),  best_model(), best_record(),          metrics(),           tensorboard()};
}

// A link among the results is deleted as a link, so only what lies behind a real folder is at stake.
void RunFolder::require_inputs_outside(const Settings& options) const {
  std::vector<fs::path> inputs = {options.model, options.init_from, options.chat_template};
  inputs.insert(inputs.end(), options.data.begin(), options.data.end());
  inputs.insert(inputs.end(), options.eval_data.begin(), options.eval_data.end());
  if (!options.init_from.empty() && !is_peft_adapter(options.init_from))
    inputs.push_back(find_checkpoint(options.init_from));
  std::error_code no_folder;
  for (const fs::directory_entry& file : fs::directory_iterator(options.model, no_folder)) {
    if (file.is_symlink()) inputs.push_back(file);
  }
  const fs::path root = fs::canonical(path_);
  for (const fs::path& input : inputs) {
    std::error_code no_path;
    const fs::path real = fs::weakly_canonical(fs::absolute(input, no_path), no_path);
    for (const fs::path& result : all_results()) {
      if (input.empty() || no_path || !lies_within(real, root / result.filename())) continue;
      refuse("--overwrite would delete {}, which this run reads; choose another --out", input.string());
    }
  }
}

void RunFolder::require_own_results(const RunSettings& request, const Settings& options) const {
  if (!lock_) return;
  if (overwrite_) return require_inputs_outside(options);
  const RunSettings known = read_settings(ledger());
  const RunSettings before = known.empty() ? read_settings(finished()) : known;
  const bool same_run = !saved_steps().empty() || (!before.empty() && changed_settings(before, request).empty());
  const auto is_own = [&](const fs::path& result) {
    if (result == finished()) return same_run && has_ended();
    if (!same_run || known.empty() || result.has_extension()) return same_run;
    return is_recorded(known, result) ||
           (known.contains(ledger_key(result)) && known.at(ledger_key(result)) == kOfUnknownOrigin);
  };
  std::vector<fs::path> results = {final_model(), adapter(), metrics(), finished()};
  if (options.keep_best) results.insert(results.end(), {best_model(), best_record()});
  for (const fs::path& result : results) {
    if (std::error_code absent; fs::is_symlink(result, absent) && !fs::exists(result, absent)) {
      refuse("{} is a link to nothing; make what it points to, or remove it", result.string());
    }
    if (!holds_something(result) || is_own(result)) continue;
    const std::vector<std::string> changed = same_run ? std::vector<std::string>() : changed_settings(before, request);
    refuse("{} was not written by this run{}; move it, choose another --out, or start afresh with --overwrite",
           result.string(),
           changed.empty() ? "" : " but by one where " + describe_change(changed.front(), before, request));
  }
}

void RunFolder::clear_leftovers() const {
  if (!lock_) return;
  checkpoints().clear_leftovers();
  std::error_code absent;
  if (fs::is_directory(final_model(), absent) || !fs::exists(final_model(), absent)) {
    const StagedFolder unused(final_model());  // Staging clears what a killed export left.
  }
}

void RunFolder::create() {
  if (lock_) return;
  std::error_code error;
  fs::create_directories(path_, error);
  if (error) refuse("cannot make --out {}: {}; choose another folder", path_.string(), error.message());
  lock_.emplace(path_);
  if (fs::exists(metrics())) refuse("another run has just used --out {}; choose another folder", path_.string());
}

void RunFolder::begin(const RunSettings& request) {
  if (std::exchange(overwrite_, false)) {
    for (const fs::path& result : all_results()) fs::remove_all(result);
  }
  RunSettings known = read_settings(ledger());
  for (const fs::path& result : {final_model(), adapter()}) {
    if (!holds_something(result)) {
      known.erase(ledger_key(result));
    } else if (!known.contains(ledger_key(result))) {
      known[ledger_key(result)] = has_ended() ? digest_of(result) : kOfUnknownOrigin;
    }
  }
  for (const auto& [name, value] : request) known[name] = value;
  write_settings(ledger(), known);
  fs::remove(finished());
}

void RunFolder::make_way_for(const std::vector<fs::path>& results, const Notify& notify) const {
  RunSettings known = read_settings(ledger());
  for (const fs::path& result : results) {
    if (result.empty()) continue;
    if (holds_something(result) && !is_recorded(known, result)) {
      notify(fmt::format("{} is not known to be this run's, so it is kept as {}.", result.string(),
                         set_aside(result).string()));
    }
    known[ledger_key(result)] = kBeingWritten;
  }
  write_settings(ledger(), known);
}

void RunFolder::record_results(const std::vector<fs::path>& results) const {
  RunSettings known = read_settings(ledger());
  for (const fs::path& result : results) {
    if (!result.empty()) known[ledger_key(result)] = digest_of(result);
  }
  write_settings(ledger(), known);
}

void RunFolder::record_no_model(const Notify& notify) const {
  if (holds_something(final_model())) {
    notify(fmt::format("{} is not of the last step, so it is kept as {}.", final_model().string(),
                       set_aside(final_model()).string()));
  }
  RunSettings known = read_settings(ledger());
  known[ledger_key(final_model())] = kNotWritten;
  write_settings(ledger(), known);
}

void RunFolder::mark_finished(RunSettings recorded, int64_t step) const {
  recorded[kLastStep] = std::to_string(step);
  write_settings(finished(), recorded);
}

bool RunFolder::adapter_is_newest() const {
  if (!is_peft_adapter(adapter())) return false;
  const std::vector<int64_t> steps = saved_steps();
  return steps.empty() || std::strtoll(read_settings(finished())[kLastStep].c_str(), nullptr, 10) > steps.front();
}

}  // namespace spillway

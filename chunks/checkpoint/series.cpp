#include "chunks/checkpoint/series.h"

#include <algorithm>
#include <charconv>

#include "chunks/checkpoint/manifest.h"
#include "runtime/io/file.h"

namespace spillway {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kPrefix = "step-";

std::vector<std::string> names_in(const fs::path& folder) {
  std::vector<std::string> names;
  std::error_code error;
  for (const fs::directory_entry& entry : fs::directory_iterator(folder, error)) {
    names.push_back(entry.path().filename().string());
  }
  // A folder that cannot be listed must not pass for an empty one, or the run would start again.
  if (error && error != std::errc::no_such_file_or_directory) {
    refuse("cannot list {}: {}", folder.string(), error.message());
  }
  return names;
}

}  // namespace

fs::path CheckpointSeries::path_of(int64_t step) const { return folder_ / fmt::format("{}{}", kPrefix, step); }

std::vector<int64_t> CheckpointSeries::steps() const {
  std::vector<int64_t> steps;
  for (const std::string& name : names_in(folder_)) {
    int64_t step = -1;
    if (name.starts_with(kPrefix)) std::from_chars(name.data() + kPrefix.size(), name.data() + name.size(), step);
    if (step >= 0 && path_of(step).filename() == name) steps.push_back(step);
  }
  std::ranges::sort(steps, std::greater());
  return steps;
}

void CheckpointSeries::keep_last(int64_t count, int64_t newest) const {
  for (const int64_t step : steps()) {
    if (step > newest || count-- > 0) continue;
    // Renamed first, so that a half-deleted one is never taken for a checkpoint.
    const fs::path doomed = folder_ / fmt::format(".{}{}.spillway-old", kPrefix, step);
    fs::rename(path_of(step), doomed);
    fs::remove_all(doomed);
  }
}

fs::path CheckpointSeries::set_aside(int64_t step) const {
  fs::path aside = path_of(step) += ".damaged";
  for (int copy = 2; fs::exists(aside); ++copy) aside = path_of(step) += fmt::format(".damaged-{}", copy);
  fs::rename(path_of(step), aside);
  File::open_folder(folder_).sync();
  return aside;
}

void CheckpointSeries::clear_leftovers() const {
  for (const std::string& name : names_in(folder_)) {
    if (name.starts_with(fmt::format(".{}", kPrefix)) && name.find(".spillway-") != std::string::npos) {
      fs::remove_all(folder_ / name);
    }
  }
}

fs::path find_checkpoint(const fs::path& path) {
  if (fs::exists(path / kManifestFile)) return path;
  for (const CheckpointSeries& series : {CheckpointSeries(path), CheckpointSeries(path / kSeriesFolder)}) {
    if (const std::vector<int64_t> steps = series.steps(); !steps.empty()) return series.path_of(steps.front());
  }
  refuse("{} is neither a checkpoint, with a {}, nor a run that has one; a model folder is for --model", path.string(),
         kManifestFile);
}

}  // namespace spillway

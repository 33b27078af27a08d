#include "optim/session/machine_profile.h"
#include "optim/session/setting_table.h"
#include "runtime/host/parallel.h"
#include "runtime/io/replace.h"
#include "tools/cli/commands.h"
#include "tools/cli/flags.h"
#include "tools/reports/survey.h"

namespace spillway {
namespace {

void check_destination(const std::filesystem::path& file) {
  std::error_code ignored;
  if (std::filesystem::is_directory(file, ignored)) refuse("--save {} is a folder; name a file", file.string());
  if (file.has_parent_path() && !std::filesystem::is_directory(file.parent_path(), ignored)) {
    refuse("--save {}: there is no folder {}; make it first", file.string(), file.parent_path().string());
  }
}

}  // namespace

void doctor_command(Arguments arguments, const Notify& notify) {
  Flags flags("doctor", "Shows what this machine has, measures its rates for later plans, and gives advice.");
  SurveyOptions options;
  std::filesystem::path profile;
  std::optional<DeviceKind> device;
  flags.add(option::text("--save", "FILE", profile, "Write the profile that --machine of plan, tune and trace reads"));
  flags.add(option::text("--out", "FOLDER", options.out,
                         "Where runs will go, to look at its disk; nothing is written there (.)"));
  flags.add(
      option::size("--pin", options.pin_bytes, "Host memory to try to pin (a quarter of what is free, up to 4GiB)"));
  flags.add(
      option::text("--offload-dir", "FOLDER", options.offload_dir, "A disk to measure, with up to 4 GiB of writes"));
  flags.add(device_option(device));
  if (!flags.parse(arguments)) return;
  if (!profile.empty()) check_destination(profile);

  const ThreadLimit threads(Topology().cpus());
  const bool on_gpu = device ? device == DeviceKind::kCuda : why_no_gpu().empty();
  const std::unique_ptr<Backend> backend = on_gpu ? make_cuda_backend(false) : make_cpu_backend();
  const Survey survey = survey_machine(*backend, options, notify);
  fmt::print("{}", survey_text(survey));
  std::fflush(stdout);  // Or later notes land inside it, where both go to one file.
  if (profile.empty()) return;
  replace_file(profile, machine_profile_text(survey.machine));
  notify(fmt::format("Wrote {}.", profile.string()));
}

}  // namespace spillway

#include "optim/session/machine_profile.h"
#include "optim/session/setting_table.h"
#include "runtime/host/parallel.h"
#include "runtime/io/replace.h"
#include "tools/cli/commands.h"
#include "tools/cli/flags.h"
#include "tools/reports/self_check.h"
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

void check_gpu() {
  fmt::print("\nCheck: the GPU in bf16 against the CPU in fp32. The figure is the one nearest to its limit.\n");
  int wrong = 0;
  for (const TinyModel& model : tiny_models()) {
    std::fflush(stdout);
    const Finding finding =
        compare(train_tiny(model, DeviceKind::kCuda, DType::kBf16), train_tiny(model, DeviceKind::kCpu, DType::kFp32),
                train_tiny(model, DeviceKind::kCpu, DType::kBf16));
    wrong += finding.is_right() ? 0 : 1;
    fmt::print("  {:5}  {}: {} is off by {:.2f}%, and may be by {:.2f}%\n", finding.is_right() ? "right" : "WRONG",
               model.name, finding.what, 100 * finding.error, 100 * finding.limit);
  }
  std::fflush(stdout);
  if (wrong == 0) return;
  fail(
      "this GPU gets {} of the {} models wrong, so do not train on it as it is. Try again with {}=8.0, which takes the "
      "plainest kernels, and report this output",
      wrong, tiny_models().size(), kPoseVariable);
}

}  // namespace

void doctor_command(Arguments arguments, const Notify& notify) {
  Flags flags("doctor", "Shows what this machine has, measures its rates for later plans, and gives advice.");
  SurveyOptions options;
  std::filesystem::path profile;
  std::optional<DeviceKind> device;
  bool check = false;
  flags.add(option::text("--save", "FILE", profile, "Write the profile that --machine of plan, tune and trace reads"));
  flags.add(option::text("--out", "FOLDER", options.out,
                         "Where runs will go, to look at its disk; nothing is written there (.)"));
  flags.add(
      option::size("--pin", options.pin_bytes, "Host memory to try to pin (a quarter of what is free, up to 4GiB)"));
  flags.add(
      option::text("--offload-dir", "FOLDER", options.offload_dir, "A disk to measure, with up to 8 GiB of writes"));
  flags.add(option::toggle("--check", check,
                           "Also train tiny models on the GPU, and compare their gradients with the CPU's"));
  flags.add(device_option(device));
  if (!flags.parse(arguments)) return;
  if (!profile.empty()) check_destination(profile);

  const ThreadLimit threads(Topology().cpus());
  const bool on_gpu = device ? device == DeviceKind::kCuda : why_no_gpu().empty();
  if (check && !on_gpu) {
    refuse("--check compares a GPU with the CPU, and {}; leave it out",
           device ? "--device cpu names none" : why_no_gpu());
  }
  const std::unique_ptr<Backend> backend = on_gpu ? make_cuda_backend(false) : make_cpu_backend();
  const Survey survey = survey_machine(*backend, options, notify);
  fmt::print("{}", survey_text(survey));
  std::fflush(stdout);  // Or later notes land inside it, where both go to one file.
  if (!profile.empty()) {
    replace_file(profile, machine_profile_text(survey.machine));
    notify(fmt::format("Wrote {}.", profile.string()));
  }
  if (check) check_gpu();
}

}  // namespace spillway

#include <algorithm>
#include <array>
#include <cstdio>
#include <vector>

#include "runtime/base/printable.h"
#include "runtime/ranks/launch/launch.h"
#include "tools/cli/commands.h"
#include "tools/cli/flags.h"

namespace spillway {
namespace {

struct Command {
  const char* name;
  void (*run)(Arguments, const Notify&);
  const char* summary;
};

constexpr std::array kCommands = {
    Command{"train", train_command, "Train a model and export it"},
    Command{"stop", stop_command, "Make a run save and stop"},
    Command{"plan", plan_command, "Show where a run's memory and time would go, without running it"},
    Command{"tune", tune_command, "Sweep static placements, and rank them beside the automatic one"},
    Command{"trace", trace_command, "Show where the memory and the time of real steps go"},
    Command{"doctor", doctor_command, "Show what this machine has, and measure its rates"},
    Command{"data", data_command, "Preview and tokenize data"},
    Command{"export", export_command, "Turn a checkpoint into a Hugging Face folder"},
    Command{"inspect", inspect_command, "List and verify a model or checkpoints"},
    Command{"bench", bench_command, "Measure the CPU's optimizer, the GPU's kernels, or checkpoints"},
};

void print_usage(std::FILE* to) {
  fmt::print(to,
             "Spillway trains transformers that are larger than GPU memory.\n\n"
             "  spillway train --model Qwen/Qwen3-8B --data chats.jsonl --out run\n\nCommands:\n");
  for (const Command& command : kCommands) fmt::print(to, "  {:9}{}\n", command.name, command.summary);
  fmt::print(to, "\n`spillway COMMAND --help` lists a command's flags, and `spillway --version` gives the version.\n");
}

void dispatch(Arguments arguments) {
  const std::string& name = arguments.front();
  if (name == "--help" || name == "-h" || name == "help") return print_usage(stdout);
  if (name == "--version") return fmt::print("spillway {}\n", SPILLWAY_VERSION);
  std::vector<std::string> names;
  for (const Command& command : kCommands) {
    if (name == command.name) {
      return command.run(arguments.subspan(1),
                         [](const std::string& line) { std::fprintf(stderr, "%s\n", printable_lines(line).c_str()); });
    }
    names.emplace_back(command.name);
  }
  refuse("there is no command '{}'.{} See `spillway --help`", name, suggestion(name, names));
}

}  // namespace

int run_program(Arguments arguments) {
  if (arguments.empty()) {
    print_usage(stderr);
    return 2;
  }
  try {
    dispatch(arguments);
    return 0;
  } catch (const std::exception& error) {
    const int status = dynamic_cast<const Refusal*>(&error) != nullptr ? 2 : 1;
    report_exit(status, printable_lines(error.what()));
    return status;
  }
}

}  // namespace spillway

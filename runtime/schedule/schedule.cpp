#include "runtime/schedule/schedule.h"

#include <fmt/core.h>

namespace spillway {

std::string_view name_of(StreamId stream) {
  constexpr std::array<std::string_view, kStreams> kNames = {"compute",    "upload", "download",  "host",
                                                             "collective", "layer",  "disk read", "disk write"};
  return kNames[stream];
}

std::string label(const Schedule& schedule, const Instruction& instruction, std::span<const std::string> blocks) {
  if (instruction.is_copy()) {
    const Buffer& buffer = schedule.program.buffers[instruction.buffer];
    return fmt::format("{} {}: {}", name_of(instruction.stream), name_of(buffer.kind), buffer.name);
  }
  const Task& task = schedule.program.tasks[instruction.task];
  if (task.block >= std::ssize(blocks)) return std::string(task.op->name());
  return fmt::format("{}: {}", task.op->name(), blocks[task.block]);
}

std::string to_text(const Schedule& schedule, std::span<const std::string> blocks) {
  std::string text;
  for (size_t section = 0; section + 1 < schedule.section_starts.size(); ++section) {
    text += fmt::format("section {}\n", section);
    for (int i = schedule.section_starts[section]; i < schedule.section_starts[section + 1]; ++i) {
      const Instruction& instruction = schedule.instructions[i];
      text += fmt::format("{:6} {:8} {} ", i, name_of(instruction.stream), label(schedule, instruction, blocks));
      if (instruction.is_copy()) {
        text += fmt::format(" {:#x}+{} -> {:#x}", instruction.from, instruction.bytes, instruction.to);
      } else {
        int address = instruction.first_address;
        for (const Operand& operand : schedule.program.tasks[instruction.task].operands) {
          const int64_t at = schedule.addresses[address++];
          if (operand.buffer == kNoBuffer) continue;
          text += fmt::format(" {}{:#x}+{}", "rwu"[static_cast<int>(operand.access)], at, operand.bytes);
        }
      }
      for (const int awaited : instruction.waits) {
        if (awaited >= 0) text += fmt::format(" after {}", awaited);
      }
      text += '\n';
    }
  }
  return text;
}

}  // namespace spillway

#pragma once

// A schedule that is small enough to write by hand.

#include <functional>

#include "runtime/kernels/basic.h"
#include "runtime/schedule/schedule.h"

namespace spillway::test {

class LambdaOp final : public Op {
 public:
  std::string_view name() const override { return "lambda"; }
  void run(const Launch& launch) const override { body(launch); }
  std::optional<Communication> communication() const override { return talks; }

  std::function<void(const Launch&)> body;
  std::optional<Communication> talks;
};

// The host holds a weight at 0 and a result at kBytes. The device doubles the weight into the result, and once the
// weight is uploaded, the host adds 1 to it in the update phase.
struct TinySchedule {
  static constexpr int64_t kCount = 64;
  static constexpr int64_t kBytes = 4 * kCount;
  enum Index : uint8_t { kUpload, kDouble, kIncrement, kDownload };

  TinySchedule() {
    twice.body = [](const Launch& launch) { launch.kernels.of<BasicKernels>().add(launch[0], launch[0], launch[1]); };
    increment.body = [](const Launch& launch) {
      for (int64_t i = 0; i < kCount; ++i) ++launch.data<float>(0)[i];
    };
    Program& program = schedule.program;
    const BufferId weight = program.add({"w", BufferKind::kWeight, kBytes, Space::kHost});
    const BufferId result = program.add({"r", BufferKind::kResult, kBytes, Space::kHost});
    const auto whole = [](BufferId id, Access access) {
      return Operand{id, access, 0, kBytes, DType::kFp32, 1, kCount};
    };
    program.tasks = {
        {.op = &twice, .operands = {whole(weight, Access::kRead), whole(result, Access::kWrite)}},
        {.op = &increment, .operands = {whole(weight, Access::kUpdate)}, .site = Space::kHost, .phases = kUpdatePhase}};
    program.sections = {{0, 0, 2}};
    schedule.instructions = {
        {.stream = kUploadStream, .buffer = weight, .from = 0, .to = 0, .bytes = kBytes},
        {.stream = kComputeStream, .task = 0, .first_address = 0},
        {.stream = kHostStream, .phases = kUpdatePhase, .task = 1, .first_address = 2},
        {.stream = kDownloadStream, .buffer = result, .from = kBytes, .to = kBytes, .bytes = kBytes}};
    for (const auto& [later, earlier] : {std::pair(kDouble, kUpload), {kIncrement, kUpload}, {kDownload, kDouble}}) {
      at(later).waits[at(earlier).stream] = earlier;
      at(earlier).records = true;
    }
    schedule.section_starts = {0, 4};
    schedule.addresses = {0, kBytes, 0};
    schedule.homes = {0, kBytes};
    schedule.space_bytes = {2 * kBytes, 2 * kBytes};
  }

  TinySchedule(const TinySchedule&) = delete;
  TinySchedule& operator=(const TinySchedule&) = delete;

  Instruction& at(Index index) { return schedule.instructions[index]; }

  LambdaOp twice;
  LambdaOp increment;
  Schedule schedule;
};

}  // namespace spillway::test

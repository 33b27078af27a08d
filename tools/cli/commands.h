#pragma once

// Each command reads its own arguments. Results go to standard output, and all else to `notify`.

#include <span>
#include <string>

#include "runtime/base/error.h"

namespace spillway {

using Arguments = std::span<const std::string>;

void train_command(Arguments arguments, const Notify& notify);
void stop_command(Arguments arguments, const Notify& notify);
void plan_command(Arguments arguments, const Notify& notify);
void tune_command(Arguments arguments, const Notify& notify);
void trace_command(Arguments arguments, const Notify& notify);
void doctor_command(Arguments arguments, const Notify& notify);
void data_command(Arguments arguments, const Notify& notify);
void export_command(Arguments arguments, const Notify& notify);
void inspect_command(Arguments arguments, const Notify& notify);
void bench_command(Arguments arguments, const Notify& notify);

// Returns the exit status: 0 done, 2 refused before anything ran, 1 failed while running.
int run_program(Arguments arguments);

}  // namespace spillway

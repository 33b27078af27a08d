#pragma once

#include "placement/step/pass.h"

namespace spillway {

// Takes the results that nothing reads from the tasks whose ops can skip them.
void skip_unread_results(Program& program, Pass& pass);

}  // namespace spillway

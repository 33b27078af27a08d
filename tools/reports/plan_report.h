#pragma once

#include <string>

#include "tools/job.h"

namespace spillway {

// A few lines for the start of a run.
std::string plan_summary(const Job& job, const Plan& plan);

// `spillway plan`: where every byte lives, and where the time goes.
std::string plan_text(const Job& job, const Plan& plan);
std::string plan_json(const Job& job, const Plan& plan);

}  // namespace spillway

#pragma once

#include <string>

#include "optim/session/blueprint.h"

namespace spillway {

// A few lines for the start of a run.
std::string plan_summary(const Blueprint& blueprint, const Plan& plan);

// `spillway plan`: where every byte lives, and where the time goes.
std::string plan_text(const Blueprint& blueprint, const Plan& plan);

std::string plan_json(const Blueprint& blueprint, const Plan& plan);

struct StagePlan {
  std::unique_ptr<Blueprint> blueprint;
  Plan plan;
};

// What the ranks of each machine take of its host's memory together. Nothing, for one rank.
std::string machines_text(std::span<const StagePlan> stages);

// With a pipeline, each figure of memory or time is the largest stage's, and `stages` has them all.
std::string plan_json(std::span<const StagePlan> stages);

}  // namespace spillway

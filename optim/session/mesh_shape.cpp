#include "optim/session/mesh_shape.h"

#include <algorithm>
#include <numeric>

#include "runtime/base/error.h"

namespace spillway {
namespace {

// Nearest first, each on as many of the ranks as it can use. A size of 1 stays, since nobody asked for that split.
std::vector<MeshShape> shapes_around(const MeshShape& asked) {
  const int stage = asked.ranks / asked.pipeline;
  const auto most = [&](int size) { return size == 1 ? 1 : std::min(2 * size, stage); };
  std::vector<MeshShape> shapes;
  for (int tensor = 1; tensor <= most(asked.tensor); ++tensor) {
    for (int expert = 1; expert <= most(asked.expert); ++expert) {
      const int used = stage - stage % std::lcm(tensor, expert);
      if (used > 0) shapes.push_back({used * asked.pipeline, tensor, asked.pipeline, expert, asked.sequence_parallel});
    }
  }
  std::ranges::stable_sort(shapes, {}, [&](const MeshShape& shape) {
    return std::pair(std::abs(shape.tensor - asked.tensor) + std::abs(shape.expert - asked.expert), -shape.ranks);
  });
  return shapes;
}

std::string changed_flags(const MeshShape& asked, const MeshShape& shape) {
  std::string flags;
  if (shape.tensor != asked.tensor) flags += fmt::format(" --tp {}", shape.tensor);
  if (shape.expert != asked.expert) flags += fmt::format(" --ep {}", shape.expert);
  if (shape.ranks != asked.ranks) flags += fmt::format(" --nproc {}", shape.ranks);
  if (shape.sequence_parallel && shape.tensor == 1) flags += " without --sequence-parallel";
  return flags;
}

}  // namespace

std::string nearest_layouts(const MeshShape& asked, const std::function<void(const Mesh&)>& build) {
  std::string on_fewer_ranks;
  for (const MeshShape& shape : shapes_around(asked)) {
    const bool uses_all = shape.ranks == asked.ranks;
    if (!uses_all && !on_fewer_ranks.empty()) continue;
    try {
      build(Mesh(shape, 0));
    } catch (const Refusal&) {
      continue;
    }
    if (uses_all) return fmt::format(";{} would{}", changed_flags(asked, shape), on_fewer_ranks);
    on_fewer_ranks = fmt::format(", and so would{}", changed_flags(asked, shape));
  }
  return "";
}

MeshShape shape_of(const Settings& options, int ranks) {
  if (options.zero && options.shard_param_frac) {
    refuse("--zero {} fixes which weights stay gathered; leave out either it or --shard-param-frac", *options.zero);
  }
  if (options.zero == 3 && options.keep_gathered)
    refuse("--zero 3 releases weights, and --keep-gathered keeps them; leave out one");
  if (options.sequence_parallel && options.tp == 1)
    refuse("--sequence-parallel splits tokens over tensor ranks, so it needs --tp 2 or more");
  // The experts wait for the model, so that a remedy can suit both.
  const Mesh grid({ranks, options.tp, options.pp}, 0);
  return {grid.ranks(), options.tp, options.pp, options.ep, options.sequence_parallel};
}

}  // namespace spillway

#include "optim/training_step.h"

#include <algorithm>

#include "runtime/error.h"

namespace spillway {
namespace {

std::vector<int64_t> sizes_of(const Graph& graph) {
  std::vector<int64_t> sizes;
  for (const Parameter& parameter : graph.parameters()) sizes.push_back(parameter.elements());
  return sizes;
}

int64_t chunk_size_for(const Graph& graph, const StepOptions& options) {
  return options.chunk_size ? *options.chunk_size : search_chunk_size(sizes_of(graph), options.chunk_search).elements;
}

}  // namespace

// Weaves the norms and the updates into each micro-batch's pass.
class TrainingStep::Builder {
 public:
  Builder(const TrainingStep& step, const Placement& placement)
      : step_(step), layout_(step.layout_), placement_(placement), program_(step.declare_buffers(placement)) {
    const auto trainable = std::ranges::count_if(step.graph().parameters(), &Parameter::trainable);
    program_.add({.name = "gradient norms",
                  .kind = BufferKind::kResult,
                  .bytes = 8 * trainable,
                  .home = Space::kHost,
                  .retained = true});
  }

  Program build() {
    const int sections = std::min(program_.micro_batches, 3);
    for (int section = 0; section < sections; ++section) {
      pass_ = training_pass(program_, step_.graph_, step_.bindings_, placement_.blocks, section > 0);
      before_.assign(pass_.tasks.size(), {});
      after_.assign(pass_.tasks.size(), {});
      if (section == 0 && step_.defers_update()) add_deferred_updates();
      if (section == sections - 1) add_norms();
      if (section == sections - 1 && !step_.defers_update()) add_prompt_updates();
      append_section();
    }
    return std::move(program_);
  }

 private:
  // For each chunk, the first and the last task that touches its weights or its gradients.
  std::vector<std::pair<int, int>> chunk_uses() const {
    const auto chunks = static_cast<int>(layout_.chunks.size());
    std::vector<std::pair<int, int>> uses(chunks, {-1, -1});
    for (int task = 0; task < std::ssize(pass_.tasks); ++task) {
      for (const Operand& operand : pass_.tasks[task].operands) {
        if (operand.buffer == kNoBuffer || operand.buffer >= layout_.state(0)) continue;
        auto& [first, last] = uses[operand.buffer % chunks];
        if (first < 0) first = task;
        last = task;
      }
    }
    return uses;
  }

  Task update_task(int index, Phases phases) {
    const Slice& slice = layout_.slices[index];
    const auto range = [&](BufferId buffer, Access access, DType type) {
      return Operand{buffer, access,        slice.offset * size_of(type), slice.elements * size_of(type), type,
                     1,      slice.elements};
    };
    const int64_t state_bytes = program_.buffers[layout_.state(index)].bytes;
    Task task = make_task(program_, step_.update_ops_[index],
                          {range(layout_.gradients(slice.chunk), Access::kRead, step_.format_.gradients),
                           range(layout_.weights(slice.chunk), Access::kUpdate, step_.format_.weights),
                           {state_bytes > 0 ? layout_.state(index) : kNoBuffer, Access::kUpdate, 0, state_bytes}});
    task.site = placement_.slices[index] == UpdatePath::kHost ? Space::kHost : Space::kDevice;
    task.phases = phases;
    return task;
  }

  // Updates that need no copy run first and free their gradients; carried state leads, so that it can leave at once.
  // Streamed state is spread over the forward pass, to keep the link busy from the start. The rest runs just in time.
  void add_deferred_updates() {
    const std::vector<std::pair<int, int>> uses = chunk_uses();
    const auto streamed = std::ranges::count(placement_.slices, UpdatePath::kStreamed);
    int64_t streamed_so_far = 0;
    for (const UpdatePath path :
         {UpdatePath::kHost, UpdatePath::kCarried, UpdatePath::kResident, UpdatePath::kStreamed}) {
      for (int index = 0; index < std::ssize(layout_.slices); ++index) {
        if (placement_.slices[index] != path) continue;
        const int chunk = layout_.slices[index].chunk;
        const ChunkPlacement& homes = placement_.chunks[chunk];
        int position = uses[chunk].first;
        const int64_t turn = path == UpdatePath::kStreamed ? ++streamed_so_far * pass_.turn / streamed : 0;
        if (path != UpdatePath::kHost && homes.weights == Space::kDevice && homes.gradients == Space::kDevice) {
          position = std::min(position, static_cast<int>(turn));
        }
        before_[position].push_back(update_task(index, kUpdatePhase));
      }
    }
  }

  // The device's slices go first, while it still has its copy of the chunk.
  void add_prompt_updates() {
    const std::vector<std::pair<int, int>> uses = chunk_uses();
    for (const bool on_host : {false, true}) {
      for (int index = 0; index < std::ssize(layout_.slices); ++index) {
        if ((placement_.slices[index] == UpdatePath::kHost) != on_host) continue;
        after_[uses[layout_.slices[index].chunk].second].push_back(update_task(index, kPassPhase));
      }
    }
  }

  void add_norms() {
    const DType type = step_.format_.gradients;
    int64_t share = 0;
    for (size_t index = 0; index < pass_.gradient_done.size(); ++index) {
      const Parameter& parameter = step_.graph().parameters()[index];
      if (!parameter.trainable) continue;
      if (pass_.gradient_done[index] < 0) refuse("the loss does not depend on {}; freeze it", parameter.parts[0].name);
      const ParameterBinding& binding = step_.bindings_.parameters[index];
      after_[pass_.gradient_done[index]].push_back(
          make_task(program_, step_.norm_op_,
                    {{binding.gradients, Access::kRead, binding.offset * size_of(type),
                      binding.padded_elements * size_of(type), type, parameter.rows, parameter.cols},
                     {step_.norm_shares(), Access::kWrite, 8 * share++, 8}}));
    }
  }

  void append_section() {
    Section section{.begin = static_cast<int>(program_.tasks.size())};
    for (int index = 0; index < std::ssize(pass_.tasks); ++index) {
      const auto append = [&, block = pass_.tasks[index].block, visit = pass_.tasks[index].visit](Task& task) {
        task.block = block;
        task.visit = visit;
        program_.tasks.push_back(std::move(task));
      };
      std::ranges::for_each(before_[index], append);
      if (index == pass_.turn) section.turn = static_cast<int>(program_.tasks.size());
      append(pass_.tasks[index]);
      std::ranges::for_each(after_[index], append);
    }
    section.end = static_cast<int>(program_.tasks.size());
    program_.sections.push_back(section);
  }

  const TrainingStep& step_;
  const ChunkLayout& layout_;
  const Placement& placement_;
  Program program_;
  Pass pass_;
  std::vector<std::vector<Task>> before_;  // For each task of the pass.
  std::vector<std::vector<Task>> after_;
};

TrainingStep::TrainingStep(Graph model, const StepOptions& options)
    : options_(options),
      format_{model.type(), model.gradient_type(), options.master_weights, options.moments},
      graph_(differentiate(std::move(model))),
      layout_(graph().parameters(), chunk_size_for(graph(), options)),
      bindings_{.inputs = inputs(), .losses = losses()},
      norm_op_(options.norm_type) {
  if (options.batch < 1 || options.sequence_length < 1) refuse("the batch and the sequence length must be at least 1");
  if (!(options.norm_type >= 1)) refuse("the norm type must be at least 1, not {}", options.norm_type);
  if (format_.gradients != DType::kFp32 && format_.gradients != format_.weights) {
    refuse("{0} weights take gradients in {0} or fp32, not {1}", name_of(format_.weights), name_of(format_.gradients));
  }
  for (size_t index = 0; index < layout_.places.size(); ++index) {
    const auto [chunk, offset] = layout_.places[index];
    bindings_.parameters.push_back({layout_.weights(chunk), layout_.gradients(chunk), offset,
                                    round_up(graph().parameters()[index].elements(), kBlockElements)});
  }
  for (const Slice& slice : layout_.slices) update_ops_.emplace_back(slice, graph().parameters(), format_, pending_);
}

int64_t TrainingStep::chunk_waste() const { return spillway::chunk_waste(sizes_of(graph()), layout_.chunk_size); }

Program TrainingStep::declare_buffers(const Placement& placement) const {
  if (placement.chunks.size() != layout_.chunks.size() || placement.slices.size() != layout_.slices.size() ||
      placement.blocks.size() != graph().blocks().size() || placement.micro_batch < 1 || placement.prefetch < 0) {
    refuse("a placement needs a micro-batch, and an entry for each of the {} chunks, {} slices and {} blocks",
           layout_.chunks.size(), layout_.slices.size(), graph().blocks().size());
  }
  Program program{.extent = {placement.micro_batch * sequence_length(), sequence_length()},
                  .micro_batches = ceil_div(batch(), placement.micro_batch)};
  for (size_t i = 0; i < layout_.chunks.size(); ++i) {
    program.add({.name = layout_.chunks[i].name,
                 .kind = BufferKind::kWeight,
                 .bytes = layout_.chunks[i].elements * size_of(format_.weights),
                 .home = placement.chunks[i].weights,
                 .retained = placement.chunks[i].retained});
  }
  for (size_t i = 0; i < layout_.chunks.size(); ++i) {
    program.add({.name = layout_.chunks[i].name,
                 .kind = BufferKind::kGradient,
                 .bytes = layout_.chunks[i].elements * size_of(format_.gradients),
                 .home = placement.chunks[i].gradients,
                 .outlasts_step = layout_.chunks[i].trainable && defers_update()});
  }
  for (size_t i = 0; i < layout_.slices.size(); ++i) {
    program.add({.name = layout_.chunks[layout_.slices[i].chunk].name,
                 .kind = BufferKind::kState,
                 .bytes = StatePlanes(format_, layout_.slices[i].elements).bytes,
                 .home = placement.slices[i] == UpdatePath::kResident ? Space::kDevice : Space::kHost,
                 .carried = placement.slices[i] == UpdatePath::kCarried && defers_update()});
  }
  program.add({.name = "tokens",
               .kind = BufferKind::kInput,
               .bytes = kInputs * input_stride(program.extent),
               .home = Space::kHost,
               .retained = true});
  program.add({.name = "losses",
               .kind = BufferKind::kResult,
               .bytes = 4 * (program.extent.tokens + graph().balance_losses()),
               .home = Space::kHost,
               .retained = true});
  return program;
}

Program TrainingStep::program(const Placement& placement) const { return Builder(*this, placement).build(); }

Program TrainingStep::evaluation_program(const Placement& placement) const {
  Program program = declare_buffers(placement);
  for (Buffer& buffer : program.buffers) {
    buffer.outlasts_step = false;
    buffer.retained &= buffer.kind == BufferKind::kInput || buffer.kind == BufferKind::kResult;
  }
  Pass pass = evaluation_pass(program, graph_, bindings_);
  program.micro_batches = 1;
  program.sections = {{0, pass.turn, static_cast<int>(pass.tasks.size())}};
  program.tasks = std::move(pass.tasks);
  return program;
}

}  // namespace spillway

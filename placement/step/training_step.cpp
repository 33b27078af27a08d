#include "placement/step/training_step.h"

#include <algorithm>

#include "placement/step/step_builder.h"
#include "runtime/base/error.h"

namespace spillway {
namespace {

std::vector<int64_t> sizes_of(const Graph& graph, const Stage& stage) {
  std::vector<int64_t> sizes;
  for (size_t index = 0; index < stage.holds.size(); ++index) {
    if (stage.holds[index]) sizes.push_back(graph.parameters()[index].reserved_elements());
  }
  return sizes;
}

ChunkLayout layout_for(const Graph& graph, const Stage& stage, const StepOptions& options) {
  ChunkSearch search = options.chunk_search;
  search.group_size = graph.mesh().size(Group::kData);
  return {graph.parameters(),
          options.chunk_size ? *options.chunk_size : search_chunk_size(sizes_of(graph, stage), search).elements,
          {graph.mesh(), options.zero != 0, stage.holds, stage.tied}};
}

void require_every_gradient(const TrainingGraph& graph) {
  std::vector<bool> written(graph.model.parameters().size());
  for (const Node& node : graph.backward) {
    for (const ValueId id : node.outputs) {
      if (id != kNoValue && graph.model.value(id).kind == Value::Kind::kWeightGradient)
        written[graph.model.value(id).index] = true;
    }
  }
  for (size_t index = 0; index < written.size(); ++index) {
    const Parameter& parameter = graph.model.parameters()[index];
    if (parameter.trainable && !written[index])
      refuse("the loss does not depend on {}; freeze it", parameter.parts[0].name);
  }
}

}  // namespace

TrainingStep::TrainingStep(Graph model, const StepOptions& options)
    : options_(options),
      format_{model.type(), model.gradient_type(), options.master_weights, options.moments},
      graph_(differentiate(std::move(model))),
      stage_(stage_of(graph_)),
      layout_(layout_for(graph(), stage_, options)),
      bindings_{
          .parameters = std::vector<ParameterBinding>(layout_.places.size()), .inputs = inputs(), .losses = losses()},
      weaver_(graph().mesh()),
      zero_(graph(), layout_, options.zero) {
  if (options.batch < 1 || options.sequence_length < 1) refuse("the batch and the sequence length must be at least 1");
  if (!(options.norm_type >= 1)) refuse("the norm type must be at least 1, not {}", options.norm_type);
  if (format_.gradients != DType::kFp32 && format_.gradients != format_.weights) {
    refuse("{0} weights take gradients in {0} or fp32, not {1}", name_of(format_.weights), name_of(format_.gradients));
  }
  require_every_gradient(graph_);
  for (int index = 0; index < std::ssize(layout_.chunks); ++index) {
    const Chunk& chunk = layout_.chunks[index];
    int64_t end = chunk.whole_elements();
    for (auto parameter = chunk.parameters.rbegin(); parameter != chunk.parameters.rend(); ++parameter) {
      const int64_t offset = layout_.places[*parameter].offset;
      const int64_t count = std::exchange(end, offset) - offset;
      const auto range = [&](BufferId buffer, const Encoding& encoding) {
        return ByteRange{buffer, encoding.bytes(offset), encoding.bytes(count)};
      };
      bindings_.parameters[*parameter] = {range(layout_.weights(index), chunk.encoding),
                                          range(layout_.gradients(index), Encoding::plain(format_.gradients))};
    }
    norm_ops_.emplace_back(layout_, index, options.norm_type);
  }
  for (const Slice& slice : layout_.slices) {
    prompt_ops_.emplace_back(slice, format_, prompt_update_, UpdatePart::kWhole);
    for (int part = 0; part < kUpdateParts; ++part)
      deferred_ops_.emplace_back(slice, format_, deferred_update_, static_cast<UpdatePart>(part));
  }
}

int TrainingStep::batch() const { return ceil_div(options_.batch, graph().mesh().size(Group::kData)); }

int64_t TrainingStep::token_multiple() const {
  return graph().mesh().splits_tokens() ? graph().mesh().size(Group::kTensor) : 1;
}

int64_t TrainingStep::chunk_waste() const {
  return spillway::chunk_waste(sizes_of(graph(), stage_), layout_.chunk_size);
}

Program TrainingStep::program(const Placement& placement) const { return StepBuilder(*this, placement).training(); }

Program TrainingStep::abridged_program(const Placement& placement, int most_slots) const {
  return StepBuilder(*this, placement).training(most_slots);
}

Program TrainingStep::forward_program(const Placement& placement, bool with_update) const {
  return StepBuilder(*this, placement).forward(with_update);
}

}  // namespace spillway

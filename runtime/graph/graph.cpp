#include "runtime/graph/graph.h"

#include "runtime/base/error.h"
#include "runtime/ops/collectives.h"

namespace spillway {

namespace {

// Appends this rank's share of the parameter's last part. A vector grows to the right, and a matrix downwards.
void add_tiles(Parameter& parameter, const Mesh& mesh, int segments) {
  const Shape& shape = parameter.parts.back().shape;
  const bool is_vector = shape.size() == 1;
  const int64_t rows = is_vector ? 1 : shape[0];
  const int64_t cols = element_count(shape) / rows;
  const int64_t ranks = mesh.size(Group::kTensor);
  const int64_t rank = mesh.coordinate(Group::kTensor);
  Tile tile{static_cast<int>(parameter.parts.size()) - 1, cols, 0, rows, 0, cols, parameter.elements(), cols};
  // A vocabulary need not divide. Then the first ranks get one more.
  const auto cut = [&](int64_t& first, int64_t& count, int64_t elements_each) {
    const int64_t whole = count;
    first = rank * (whole / ranks) + std::min(rank, whole % ranks);
    count = whole / ranks + (rank < whole % ranks ? 1 : 0);
    parameter.spare_elements += (ceil_div(whole, ranks) - count) * elements_each;
  };
  if (parameter.sharding == Sharding::kRows) cut(tile.row, tile.rows, cols);
  if (parameter.sharding != Sharding::kColumns) segments = 1;
  if (parameter.sharding == Sharding::kColumns) {
    if (cols % (ranks * segments) != 0 && (!is_vector || segments > 1)) {
      throw Indivisible(fmt::format("--tp {} does not divide the {} columns of {}", ranks, cols / segments,
                                    parameter.parts.back().name));
    }
    tile.cols /= segments;
    cut(tile.col, tile.cols, 1);
    tile.stride = tile.cols * segments;
  }
  parameter.rows = is_vector ? 1 : parameter.rows + tile.rows;
  parameter.cols = is_vector ? parameter.cols + tile.stride : tile.stride;
  for (int segment = 0; segment < segments; ++segment, tile.col += cols / segments, tile.offset += tile.cols)
    parameter.tiles.push_back(tile);
}

// As add_tiles, for a matrix whose rows are runs of these lengths.
void add_row_segments(Parameter& parameter, const Mesh& mesh, const std::vector<int64_t>& lengths) {
  const TensorInfo& tensor = parameter.parts.back();
  const int64_t ranks = mesh.size(Group::kTensor);
  const int64_t cols = parameter.cols = element_count(tensor.shape) / tensor.shape[0];
  int64_t first = 0;
  for (const int64_t length : lengths) {
    if (length % ranks != 0)
      throw Indivisible(fmt::format("--tp {} does not divide a run of {} rows of {}", ranks, length, tensor.name));
    const int64_t rows = length / ranks;
    parameter.tiles.push_back({static_cast<int>(parameter.parts.size()) - 1, cols,
                               first + rows * mesh.coordinate(Group::kTensor), rows, 0, cols, parameter.elements(),
                               cols});
    parameter.rows += rows;
    first += length;
  }
}

// Codes that share a scale stay together. Only the last part is new.
void check_groups(const Parameter& parameter, const Mesh& mesh) {
  const TensorInfo& tensor = parameter.parts.back();
  const int group = parameter.encoding.group();
  const std::string_view codes = name_of(parameter.encoding.codes);
  if (element_count(tensor.shape) % group != 0) {
    refuse("{} cannot be held as {}, since its {} elements are no multiple of {}; train this model unquantised",
           tensor.name, codes, element_count(tensor.shape), group);
  }
  const int part = static_cast<int>(parameter.parts.size()) - 1;
  for (auto tile = parameter.tiles.rbegin(); tile != parameter.tiles.rend() && tile->part == part; ++tile) {
    const int64_t run = tile->cols == tile->tensor_cols ? tile->elements() : tile->cols;
    if (run % group == 0 && tile->in_tensor(0) % group == 0) continue;
    throw Indivisible(fmt::format("--tp {} cuts {} into runs of {} elements, but {} has a scale for each {}",
                                  mesh.size(Group::kTensor), tensor.name, run, codes, group));
  }
}

}  // namespace

Graph::Graph(GraphOptions options) : options_(std::move(options)) {
  for (const char* name : {"ids", "positions", "labels", "order", "row starts", "token weights", "targets"}) {
    add_value({.name = name, .kind = Value::Kind::kInput, .index = static_cast<int>(values_.size())});
  }
  add_value({.name = "losses", .kind = Value::Kind::kLosses});
}

std::vector<ValueId> Graph::fused_parameters(const std::vector<TensorInfo>& parts, Initializer initializer,
                                             const Split& split) {
  const bool experts = split.parts_an_expert > 0;
  const int holders = experts ? mesh().size(Group::kExpert) : 1;
  if (const int64_t count = experts ? std::ssize(parts) / split.parts_an_expert : 1; count % holders != 0) {
    throw Indivisible(fmt::format("--ep {} does not divide the model's {} experts", holders, count));
  }
  const Sharding sharding = experts ? Sharding::kReplicated : weight_on_mesh(split.sharding);
  std::vector<ValueId> weights;
  for (size_t index = 0; index < parts.size(); ++index) {
    const TensorInfo& part = parts[index];
    const bool trainable = !options_.is_frozen || !options_.is_frozen(part.name);
    const bool coded = split.decoded && !trainable && options_.codes_of;
    const Encoding encoding{type(), coded ? options_.codes_of(part.name) : Codes::kPlain};
    if (weights.empty() || parameters_.back().trainable != trainable || parameters_.back().encoding != encoding) {
      if (holders > 1 && !weights.empty())
        refuse("with --ep, freeze or quantise all of a layer's experts or none, not only {}", part.name);
      weights.push_back(
          add_value({part.name, Value::Kind::kWeight, type(), 0, sharding, static_cast<int>(parameters_.size())}));
      parameters_.push_back({.initializer = initializer,
                             .sharding = sharding,
                             .trainable = trainable,
                             .replicas = experts ? Group::kExpertData : Group::kData,
                             .encoding = encoding});
    }
    parameters_.back().parts.push_back(part);
    if (holders > 1 && static_cast<int>(index * holders / parts.size()) != mesh().coordinate(Group::kExpert)) continue;
    if (sharding == Sharding::kRows && index < split.row_segments.size() && !split.row_segments[index].empty()) {
      add_row_segments(parameters_.back(), mesh(), split.row_segments[index]);
    } else {
      add_tiles(parameters_.back(), mesh(), split.segments);
    }
    check_groups(parameters_.back(), mesh());
    values_.back().cols = parameters_.back().cols;
  }
  return weights;
}

ValueId Graph::parameter(const TensorInfo& tensor, Initializer initializer, const Split& split) {
  return fused_parameters({tensor}, initializer, split).front();
}

ValueId Graph::constant(const TensorInfo& tensor, Initializer initializer) {
  const ValueId weight = parameter(tensor, initializer);
  parameters_.back().trainable = false;
  return weight;
}

ValueId Graph::add_value(Value value) {
  values_.push_back(std::move(value));
  return static_cast<ValueId>(values_.size() - 1);
}

ValueId Graph::activation(const std::string& name, int64_t cols, Sharding sharding) {
  if (blocks_.empty()) begin_block("model");
  return add_value({blocks_.back() + " " + name, Value::Kind::kActivation, type(), cols, sharding});
}

void Graph::add_node(Node node) {
  if (blocks_.empty()) begin_block("model");
  node.block = static_cast<int>(blocks_.size() - 1);
  nodes_.push_back(std::move(node));
}

void Graph::begin_block(std::string name) { blocks_.push_back(std::move(name)); }

Sharding Graph::on_mesh(Sharding sharding) const {
  if (mesh().size(Group::kTensor) == 1) return Sharding::kReplicated;
  return sharding == Sharding::kReplicated && splits_tokens() ? Sharding::kRows : sharding;
}

// A weight that meets only some of the tokens gets only part of its gradient.
Sharding Graph::weight_on_mesh(Sharding sharding) const {
  return sharding == Sharding::kReplicated && splits_tokens() ? Sharding::kShared : on_mesh(sharding);
}

ValueId Graph::redistribute(ValueId value, Sharding to) {
  const Sharding from = values_[value].sharding;
  to = on_mesh(to);
  if (from == to) return value;
  const ValueId out = activation(std::string(name_of(to)), values_[value].cols, to);
  add_node({ops::redistribute_op(from, to, mesh()),
            {value},
            {out},
            from == Sharding::kPartial ? Recompute::kAll : Recompute::kCheap});
  return out;
}

int64_t Graph::share(int64_t count, std::string_view what) const {
  const int ranks = mesh().size(Group::kTensor);
  if (count % ranks != 0)
    throw Indivisible(fmt::format("--tp {} does not divide the model's {} {}", ranks, count, what));
  return count / ranks;
}

std::vector<TensorInfo> Graph::tensors() const {
  std::vector<TensorInfo> all;
  for (const Parameter& parameter : parameters_) all.insert(all.end(), parameter.parts.begin(), parameter.parts.end());
  return all;
}

}  // namespace spillway

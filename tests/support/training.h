#pragma once

// Small models, rows for them, and sessions that run on poisoned memory and delayed streams.

#include <deque>
#include <filesystem>
#include <map>

#include "optim/session/session.h"
#include "placement/policy/static_policy.h"
#include "tests/support/decoder.h"

namespace spillway::test {

// Owns rows of tokens.
class Rows {
 public:
  // The eight rows that the fixtures' results were made from. They have 391 targets, and at most 208 tokens each.
  static Rows of_fixtures();

  // Rows whose ids, which are also their labels, run from `first_id` up to `end_id`.
  static Rows random(const std::vector<int>& lengths, uint64_t seed, int first_id = 0, int end_id = 50);

  Row add(std::vector<int32_t> ids, std::vector<int32_t> labels);
  const Row& operator[](size_t index) const { return rows_[index]; }
  std::vector<Sequence> unpacked() const;
  std::vector<Sequence> packed(const std::vector<std::vector<int>>& sequences) const;

 private:
  std::deque<std::vector<int32_t>> arrays_;
  std::vector<Row> rows_;
};

// Two layers with biases, head norms and a window, a vocabulary of 50, and sizes that fill no block.
DecoderConfig small_decoder();

// Every weight format with each gradient type and each kind of moments.
std::vector<StateFormat> all_formats();
std::string describe(const StateFormat& format);

using Placer = std::function<Placement(const Workload&)>;

Placer statically(Fractions fractions, int micro_batch = 1, FixedChoices fixed = {});

// Every choice that a placement has, drawn for each chunk, slice and block apart.
Placer at_random(uint64_t seed, int micro_batch = 1);

struct Recipe {
  // A model of tests/fixtures/models, trained as make_fixtures.py does.
  static Recipe of_fixture(const std::string& backend, const std::string& name);

  Recipe with(const StateFormat& format) const;
  Recipe with(Placer placer) const;
  std::unique_ptr<TrainingStep> make_step() const;

  std::string backend = "cpu";
  bool deterministic = true;
  DecoderConfig config = small_decoder();
  std::filesystem::path weights;  // A model folder. Left out, they are random.
  GraphOptions graph;
  StepOptions step{.batch = 3, .sequence_length = 24, .chunk_size = 1500};
  SessionOptions session{
      .optimizer = {.learning_rate = {1e-2}, .weight_decay = 0.1}, .loss_scale = 256, .executor = {.poison = true}};
  Placer place = statically({});
  std::function<Graph(const GraphOptions&)> model;  // Instead of the decoder of `config`.
  std::function<void(Schedule&)> tamper;            // Changes the schedule after it is verified.
  bool delayed = true;
};

using Tensors = std::map<std::string, std::vector<float>>;

// Serves tensors that are in memory.
class TensorsSource final : public TensorSource {
 public:
  explicit TensorsSource(const Tensors& tensors) : tensors_(tensors) {}
  void read(const std::string& name, int64_t first, std::span<float> out) const override;

 private:
  const Tensors& tensors_;
};

// A session with its weights loaded, and all that it needs.
class Training {
 public:
  explicit Training(const Recipe& recipe, std::unique_ptr<Backend> backend = nullptr);

  Session* operator->() { return &*session_; }
  Tensors read(Field field);  // Of each tensor that has it.
  Tensors gradients() const;
  Tensors state();  // Weights, and moments as "<name>/1" and "<name>/2".
  void load_weights(const Tensors& weights);

 private:
  std::unique_ptr<Backend> backend_;
  std::unique_ptr<TrainingStep> step_;
  std::optional<Session> session_;
};

// The same weights with adapters that are not zeros, as B starts: under those most faults would not show.
Tensors with_grown_adapters(Tensors weights);

// The loss and norm of four steps, one of them short, and the state after them. Needs a batch of 3 x 24 tokens.
Tensors outcome(Training& training);
Tensors outcome(const Recipe& recipe);

// Empty if both have the same names with the same bits; otherwise the first difference.
std::string first_difference(const Tensors& actual, const Tensors& expected);

// Empty if each tensor is within that share of its largest element, plus `absolute`.
std::string beyond_tolerance(const Tensors& actual, const Tensors& expected, double of_largest, double absolute = 0);

}  // namespace spillway::test

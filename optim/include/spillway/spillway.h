#pragma once

// Spillway as a library, on one rank. This is its only installed header. Failures throw std::runtime_error.

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

namespace spillway {

// Writes down a causal language model, layer by layer. Each layer names its tensors after `name`.
class Network {
 public:
  // A row of numbers for each token.
  enum class Activation : int32_t {};

  virtual ~Network() = default;

  // Later layers belong to a new block. Blocks are the unit of recomputation.
  virtual void begin_block(const std::string& name) = 0;
  virtual Activation embed(const std::string& name, int64_t width) = 0;
  virtual Activation rms_norm(const std::string& name, Activation x) = 0;
  virtual Activation linear(const std::string& name, Activation x, int64_t width) = 0;

  // Causal attention with rotary positions, and a SwiGLU MLP. Each adds its result to `residual`.
  virtual Activation attention(const std::string& name, Activation x, int heads, int kv_heads, Activation residual) = 0;
  virtual Activation gated_mlp(const std::string& name, Activation x, int64_t width, Activation residual) = 0;

  // The output head and the loss, with which a model ends.
  virtual void predict(const std::string& name, Activation x) = 0;
};

// A model that starts from random weights.
struct OwnModel {
  int64_t vocabulary = 0;
  std::function<void(Network&)> define;
};

// What a placement policy is told. Chunks are runs of tensors, in the order in which the model declares them.
struct MemoryProblem {
  struct Chunk {
    std::string name;
    int64_t elements = 0;
    int64_t weight_bytes = 0;
    bool trainable = true;
  };

  std::vector<Chunk> chunks;
  int64_t device_budget = 0;  // In bytes.
  int64_t host_budget = 0;
  int batch = 0;
};

// What a policy answers. It is refused, before anything is allocated, if it does not fit the budgets.
struct MemoryChoice {
  enum class Home : uint8_t { kDevice, kHost };
  enum class Update : uint8_t {
    kDevice,    // The optimizer's state lives on the device.
    kStreamed,  // It lives on the host, and passes through the device to be updated.
    kHost,      // It lives on the host, and the CPU updates it.
  };
  struct Chunk {
    Home weights = Home::kDevice;
    Update update = Update::kDevice;
  };

  std::vector<Chunk> chunks;  // One for each of the problem's.
  int micro_batch = 1;
  double recompute = 0;  // From 0, which keeps all activations, to 1, which keeps only those between blocks.
};

// Training is by AdamW at a constant rate. The names are those of the flags of `spillway train`, as are the defaults of
// what is optional.
struct TrainingSettings {
  int batch = 16;
  std::optional<int64_t> seq_len;
  std::optional<double> lr;
  double weight_decay = 0;
  uint64_t seed = 0;
  bool cpu = false;                   // Even if there is a GPU.
  bool fp32 = false;                  // Even on a GPU.
  std::optional<int64_t> gpu_memory;  // In bytes.
  std::optional<int64_t> host_memory;
  std::optional<int64_t> chunk_size;
  std::vector<std::string> freeze;
  int64_t lora_rank = 0;  // Only for Hugging Face models.
  std::optional<double> lora_alpha;
  std::vector<std::string> lora_target;

  std::function<MemoryChoice(const MemoryProblem&)> policy;  // Left out, placement is automatic.
  std::function<void(const std::string&)> notify;            // Takes notes and warnings. The library never prints.
};

struct TokenRow {
  std::vector<int32_t> ids;
  std::vector<int32_t> labels;  // In line with the ids, with -100 for no target. Left out, they are the ids.
};

struct WholeTensor {
  std::vector<int64_t> shape;
  std::vector<float> values;

  bool operator==(const WholeTensor&) const = default;
};

using NamedTensors = std::map<std::string, WholeTensor>;

// Every tensor has a weight, which is at the master's precision. Those that are trained also have AdamW's moments.
enum class StatePart : uint8_t { kWeights, kFirstMoments, kSecondMoments };

struct UnmatchedKeys {
  std::vector<std::string> missing;  // These keep their values.
  std::vector<std::string> unexpected;
};

// A model in training, with all its memory. Tensors pass whole, as fp32 in row-major order.
class Training {
 public:
  Training(const OwnModel& model, const TrainingSettings& settings);
  Training(const std::string& hugging_face_folder_or_name, const TrainingSettings& settings);
  ~Training();
  Training(Training&&) noexcept;
  Training& operator=(Training&&) noexcept;

  // Trains on at most `batch` rows, and returns their mean loss before the update.
  double step(std::span<const TokenRow> rows);

  std::vector<std::string> tensor_names() const;
  std::vector<float> tensor(const std::string& name);
  void set_tensor(const std::string& name, std::span<const float> values);

  NamedTensors state_dict(StatePart part = StatePart::kWeights);

  // The same in pieces of at most `max_bytes`, of which one exists at a time. A larger tensor comes alone.
  void for_each_state_shard(StatePart part, int64_t max_bytes, const std::function<void(NamedTensors)>& visit);

  // A wrong shape is refused, and so are unmatched keys if `strict`. Nothing has changed after a refusal.
  UnmatchedKeys load_state_dict(StatePart part, NamedTensors tensors, bool strict = true);

  // The steps so far, which AdamW's bias correction and the random numbers follow. Set it when you load moments.
  int64_t steps() const;
  void set_steps(int64_t steps);

  // Of the last step's loss, before clipping. Read it before any weight or moment, which finishes that step's update.
  std::vector<float> gradient(const std::string& name) const;

  // The planned peaks in bytes, which the run never passes.
  int64_t device_bytes() const;
  int64_t host_bytes() const;

  // Where the plan puts a step's memory and time, as `spillway trace` shows it: as text, and as one HTML page.
  std::string trace() const;
  std::string trace_html() const;

 private:
  class State;
  std::unique_ptr<State> state_;
};

}  // namespace spillway

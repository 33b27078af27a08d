#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "chunks/layout/chunk_size.h"
#include "optim/update/optimizer.h"
#include "runtime/graph/graph.h"

namespace spillway {

constexpr int64_t kDefaultSequenceLength = 2048;
constexpr int kDefaultBatch = 16;

enum class DeviceKind : uint8_t { kCpu, kCuda };
enum class LossKind : uint8_t { kCrossEntropy, kDpo };
enum class MatmulKind : uint8_t { kWide, kFp8 };
enum class OptimizerKind : uint8_t { kAdamW, kSgd };
enum class PolicyKind : uint8_t { kAuto, kStatic };
enum class RecomputeChoice : uint8_t { kAuto, kNone, kAll };

// The most that a step of some data holds.
struct StepSize {
  int sequences = 0;
  int64_t sequence_tokens = 0;
  int64_t row_tokens = 0;
  RowMix mix;
};

// The flags of train, plan, tune and trace, as setting_table.cpp describes them. What is left out has a default that
// depends on the rest.
struct Settings {
  std::string model;
  std::string revision;
  bool from_scratch = false;
  uint64_t seed = 0;
  std::vector<std::string> freeze;
  int64_t lora_rank = 0;  // 0 is no adapters.
  std::optional<double> lora_alpha;
  std::vector<std::string> lora_target;
  std::optional<Codes> base_dtype;
  bool lora_rslora = false;
  std::optional<double> lora_dropout;
  std::vector<std::string> lora_modules_to_save;
  bool merge = false;  // With neither, the merged model is written if the base is not quantised and the disk has room.
  bool no_merge = false;

  std::vector<std::string> data;
  std::filesystem::path chat_template;
  std::string template_date;  // What a template takes for today, as YYYY-MM-DD. A run keeps its first day's.
  bool random_data = false;
  std::optional<int64_t> seq_len;
  std::optional<int> batch;
  bool no_pack = false;
  bool no_shuffle = false;

  std::filesystem::path out;
  bool overwrite = false;
  bool no_save = false;
  std::vector<std::string> track;
  std::optional<DType> export_dtype;
  std::optional<int64_t> steps;
  std::optional<double> epochs;

  std::optional<int64_t> save_every;  // 0 is never.
  double save_minutes = 30;           // Without `save_every`.
  int64_t keep_last = 2;
  std::optional<int64_t> stop_after;
  bool no_background_save = false;
  bool no_save_optimizer = false;
  bool no_load_optimizer = false;
  bool require_checkpoint = false;
  std::filesystem::path init_from;
  std::vector<std::string> allow_change;

  std::vector<std::string> eval_data;
  std::optional<double> eval_split;
  std::optional<int64_t> eval_every;
  bool keep_best = false;

  LossKind loss = LossKind::kCrossEntropy;
  std::optional<double> dpo_beta;
  std::optional<double> balance_loss;  // The weight of the experts' balance loss.

  OptimizerKind optimizer = OptimizerKind::kAdamW;
  std::optional<double> lr;
  LearningRateShape lr_schedule = LearningRateShape::kCosine;
  std::optional<double> warmup;  // Steps or, below 1, a share of the run.
  double adam_beta1 = 0.9;
  double adam_beta2 = 0.999;
  double adam_eps = 1e-8;
  double weight_decay = 0;
  double max_grad_norm = 1;
  double norm_type = 2;

  std::optional<DType> precision;
  std::optional<DType> grad_dtype;
  MatmulKind matmul = MatmulKind::kWide;
  double loss_scale = 65536;
  bool no_master_weights = false;
  Moments moments = Moments::kFp32;
  bool deterministic = false;

  std::optional<int> nproc;
  std::optional<int> zero;
  int tp = 1;
  int pp = 1;
  int ep = 1;
  bool sequence_parallel = false;
  double timeout = 1800;
  int planned_stage = 0;  // The pipeline stage that a plan is for.
  std::optional<DeviceKind> device;
  std::string machine;                    // A saved profile or a card to plan for,
  std::optional<int64_t> machine_memory;  // and all of its host's memory.
  std::optional<int64_t> gpu_memory;
  std::optional<int64_t> host_memory;
  std::optional<PolicyKind> placement;
  std::optional<double> shard_param_frac;
  std::optional<double> offload_optim_frac;
  std::optional<double> offload_param_frac;
  std::filesystem::path offload_dir;
  std::optional<double> offload_disk_frac;
  std::optional<int64_t> disk_space;
  std::optional<int64_t> disk_read_rate;  // Bytes a second.
  std::optional<int64_t> disk_write_rate;
  std::optional<int> micro_batch;
  std::optional<int> layer_major;  // Micro-batches that go through a block together.
  std::optional<int> prefetch;
  RecomputeChoice recompute = RecomputeChoice::kAuto;
  bool keep_gathered = false;
  std::optional<int64_t> chunk_size;
  ChunkSearch chunk_search;

  std::optional<StepSize> step_size;  // From the data. Left out, a step is `batch` full sequences.
  bool open_ended = false;            // The user drives the session, with any number of passes a step.
};

}  // namespace spillway

#include "tools/cli/run_flags.h"

#include <cmath>

namespace spillway {
namespace {

constexpr int64_t kMostCount = int64_t{1} << 40;
constexpr int64_t kMostSequences = 1 << 20;
constexpr double kLargest = 1e30;

void add_model_and_data(Flags& flags, Settings& o) {
  flags.group("Model and data");
  flags.text("--model", "FOLDER|NAME", o.model, "A Hugging Face folder or hub name");
  flags.toggle("--from-scratch", o.from_scratch, "Read only the model's config, and start from random weights");
  flags.repeated("--freeze", "GLOB", "Leave tensors with these names as they are; repeatable", o.freeze);
  flags.text("--data", "FILE", o.data, "JSONL, plain text, or a token file from `spillway data`");
  flags.toggle("--random-data", o.random_data, "Full rows of random tokens instead, for benchmarks");
  flags.integer("--seq-len", o.seq_len, 2, 1 << 24, "Tokens a sequence (2048, or the model's limit if less)");
  flags.integer("--batch", o.batch, 1, kMostSequences, "Sequences a step (16)");
  flags.toggle("--no-pack", o.no_pack, "One row a sequence");
  flags.toggle("--no-shuffle", o.no_shuffle, "Keep the file's order");
  flags.integer("--seed", o.seed, 0, INT64_MAX, "For shuffling, random weights and stochastic rounding (0)");
}

void add_lora(Flags& flags, Settings& o) {
  flags.group("LoRA");
  flags.integer("--lora-rank", o.lora_rank, 0, 4096, "Freeze the model, and train adapters of this rank (0: none)");
  flags.number("--lora-alpha", o.lora_alpha, 1e-6, 1e6, "Adapters are scaled by this over the rank (twice the rank)");
  flags.repeated("--lora-target", "GLOB", "Adapt only these projections, such as q_proj; repeatable", o.lora_target);
}

void add_run(Flags& flags, Settings& o) {
  flags.group("The run");
  flags.text("--out", "FOLDER", o.out, "Where the metrics and the trained model go");
  flags.integer("--steps", o.steps, 1, kMostCount, "Steps, over as many epochs as they need");
  flags.integer("--epochs", o.epochs, 1, kMostSequences, "Passes over the data (1); with --steps, the shorter holds");
  flags.toggle("--no-save", o.no_save, "Write only the metrics");
  add_dtype_flag(flags, "--export-dtype", o.export_dtype, "Of the trained model (as the source); fp32 is exact");
}

void add_checkpoints(Flags& flags, Settings& o) {
  flags.group("Checkpoints (the same command resumes)");
  flags.integer("--save-every", o.save_every, 0, kMostCount, "Steps between checkpoints; 0 is none (by time)");
  flags.number("--save-minutes", o.save_minutes, 1e-6, kLargest, "Between checkpoints, without --save-every (30)");
  flags.integer("--keep-last", o.keep_last, 1, kMostSequences, "Checkpoints to keep (2)");
  flags.integer("--stop-after", o.stop_after, 1, kMostCount, "Save after this step and exit");
  flags.toggle("--no-background-save", o.no_background_save, "Wait for each save, and take no memory for a copy");
  flags.toggle("--no-save-optimizer", o.no_save_optimizer, "Leave the moments out of checkpoints");
  flags.toggle("--no-load-optimizer", o.no_load_optimizer, "Resume with moments of zero");
  flags.toggle("--require-checkpoint", o.require_checkpoint, "Refuse to start unless there is one to resume from");
  flags.text("--init-from", "FOLDER", o.init_from, "Start a new run from this checkpoint's weights");
  flags.repeated("--allow-change", "NAME", "Resume although this setting differs, such as lr; repeatable",
                 o.allow_change);
}

void add_evaluation(Flags& flags, Settings& o) {
  flags.group("Evaluation");
  flags.text("--eval-data", "FILE", o.eval_data, "Rows to measure the loss on, in any form that --data takes");
  flags.number("--eval-split", o.eval_split, 0, 1, "Or the share of --data to hold out for that, such as 0.02");
  flags.integer("--eval-every", o.eval_every, 1, kMostCount, "Steps between evaluations (a tenth of the run)");
}

void add_optimizer(Flags& flags, Settings& o) {
  flags.group("Optimizer");
  flags.choice<OptimizerKind>("--optimizer", o.optimizer,
                              {{"adamw", OptimizerKind::kAdamW}, {"sgd", OptimizerKind::kSgd}},
                              "As in PyTorch (adamw)");
  flags.number("--lr", o.lr, 0, kLargest, "The peak learning rate (2e-5; 2e-4 with LoRA; 3e-4 from scratch)");
  flags.choice<LearningRateShape>("--lr-schedule", o.lr_schedule,
                                  {{"constant", LearningRateShape::kConstant},
                                   {"linear", LearningRateShape::kLinear},
                                   {"cosine", LearningRateShape::kCosine}},
                                  "After the warm-up (cosine)");
  flags.integer("--warmup", o.warmup, 0, kMostCount, "Steps of rising learning rate (3% of the run)");
  flags.number("--adam-beta1", o.adam_beta1, 0, 1 - 1e-9, "(0.9)");
  flags.number("--adam-beta2", o.adam_beta2, 0, 1 - 1e-9, "(0.999)");
  flags.number("--adam-eps", o.adam_eps, 1e-30, kLargest, "(1e-8)");
  flags.number("--weight-decay", o.weight_decay, 0, kLargest, "Not for biases and norm weights (0)");
  flags.number("--max-grad-norm", o.max_grad_norm, 0, kLargest, "Clip the gradient to this norm; 0 is off (1)");
  flags.number("--norm-type", o.norm_type, 1, INFINITY, "The p of that norm, or inf (2)");
}

void add_precision(Flags& flags, Settings& o) {
  flags.group("Precision");
  add_dtype_flag(flags, "--precision", o.precision, "Of weights and activations (bf16 on a GPU, fp32 on the CPU)");
  add_dtype_flag(flags, "--grad-dtype", o.grad_dtype,
                 "Of gradients (the precision up to 16 sequences a rank, then fp32)");
  flags.number("--loss-scale", o.loss_scale, 1, kLargest, "The first scale of fp16's dynamic scaling (65536)");
  flags.toggle("--no-master-weights", o.no_master_weights, "Keep no fp32 weights, and round updates stochastically");
  flags.choice<Moments>("--moments", o.moments,
                        {{"fp32", Moments::kFp32}, {"bf16", Moments::kBf16}, {"int8", Moments::kInt8}},
                        "How AdamW's moments are stored (fp32)");
  flags.toggle("--deterministic", o.deterministic, "The same bits on every run and under every placement");
}

void add_placement(Flags& flags, Settings& o) {
  flags.group("Placement");
  add_device_flag(flags, o.device);
  flags.size("--gpu-memory", o.gpu_memory, "A hard budget for the device, such as 24GiB (what is free)");
  flags.size("--host-memory", o.host_memory, "A hard budget for the host (what is free)");
  flags.choice<PolicyKind>("--placement", o.placement, {{"auto", PolicyKind::kAuto}, {"static", PolicyKind::kStatic}},
                           "(auto; static if a fraction is given)");
  flags.number("--offload-optim-frac", o.offload_optim_frac, 0, 1,
               "Share of optimizer state on the host, updated by the CPU");
  flags.number("--offload-param-frac", o.offload_param_frac, 0, 1, "Share of weights whose home is the host");
  flags.number("--shard-param-frac", o.shard_param_frac, 0, 1,
               "Share of offloaded or sharded weights released after each use");
  flags.toggle("--keep-gathered", o.keep_gathered, "Keep all weights on the device, whatever those two say");
  flags.integer("--micro-batch", o.micro_batch, 1, kMostSequences, "The most sequences at once (chosen)");
  flags.choice<RecomputeChoice>(
      "--recompute", o.recompute,
      {{"auto", RecomputeChoice::kAuto}, {"none", RecomputeChoice::kNone}, {"all", RecomputeChoice::kAll}},
      "Of activations (auto)");
  flags.integer("--prefetch", o.prefetch, 0, 1024, "Copies that may run ahead of their use (chosen; 3 if static)");
  flags.integer("--chunk-size", o.chunk_size, 1, kMostCount, "Elements a chunk (searched)");
  flags.integer("--chunk-search-range", o.chunk_search.range, 0, kMostCount,
                "Elements that the search covers (its start, up to 2^25)");
  flags.integer("--chunk-search-interval", o.chunk_search.interval, 1, kMostCount,
                "Between the sizes that it tries (1024)");
  flags.integer("--chunk-search-min", o.chunk_search.minimum, 0, kMostCount, "The least size that it tries (0)");
}

void add_ranks(Flags& flags, Settings& o) {
  constexpr int kMostRanks = 1 << 15;
  flags.group("Ranks");
  flags.integer("--nproc", o.nproc, 1, kMostRanks,
                "Ranks to start on this machine (1; not needed under mpirun or srun)");
  flags.integer("--zero", o.zero, 0, 3, "The ZeRO stage (2, and 3 for the weights that the placement releases)");
  flags.integer("--tp", o.tp, 1, kMostRanks, "Ranks that split each layer (1)");
  flags.toggle("--sequence-parallel", o.sequence_parallel, "Those ranks also split the tokens between products");
  flags.integer("--pp", o.pp, 1, kMostRanks, "Pipeline stages (1)");
  flags.integer("--ep", o.ep, 1, kMostRanks, "Ranks that a layer's experts are spread over (1)");
  flags.number("--timeout", o.timeout, 1, 1e7, "Seconds that a rank may keep the others waiting (1800)");
}

}  // namespace

void add_dtype_flag(Flags& flags, const std::string& name, std::optional<DType>& target, const std::string& help) {
  flags.choice<DType>(name, target, {{"bf16", DType::kBf16}, {"fp16", DType::kFp16}, {"fp32", DType::kFp32}}, help);
}

void add_device_flag(Flags& flags, std::optional<DeviceKind>& target) {
  flags.choice<DeviceKind>("--device", target, {{"cuda", DeviceKind::kCuda}, {"cpu", DeviceKind::kCpu}},
                           "(cuda if there is a GPU)");
}

void add_run_flags(Flags& flags, Settings& options) {
  add_model_and_data(flags, options);
  add_lora(flags, options);
  add_run(flags, options);
  add_checkpoints(flags, options);
  add_evaluation(flags, options);
  add_optimizer(flags, options);
  add_precision(flags, options);
  add_placement(flags, options);
  add_ranks(flags, options);
}

}  // namespace spillway

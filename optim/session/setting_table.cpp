#include "optim/session/setting_table.h"

#include <cmath>

namespace spillway {
namespace {

using enum Constancy;
using namespace option;  // NOLINT(google-build-using-namespace): every row calls one of them.

constexpr int64_t kMostCount = int64_t{1} << 40;
constexpr int64_t kMostSequences = 1 << 20;
constexpr double kLargest = 1e30;

class Table {
 public:
  void group(std::string heading) { group_ = std::move(heading); }
  void add(Option option, Constancy constancy = kFree) { rows_.push_back({std::move(option), group_, constancy}); }
  void add_to_loop(Option option, Constancy constancy = kFree) {
    rows_.push_back({std::move(option), group_, constancy, true});
  }
  std::vector<Setting> finish() { return std::move(rows_); }

 private:
  std::string group_;
  std::vector<Setting> rows_;
};

// For a number that means the same whether it is left out or 0.
Option shown_as_zero(Option option) {
  option.show = [show = option.show] { return show() == kLeftOut ? "0" : show(); };
  return option;
}

Option warmup_option(std::optional<double>& target) {
  Option option = number("--warmup", target, 0, kMostCount,
                         "Steps of rising learning rate, or a share of the run, such as 0.1 or 10% (3%)");
  option.read = [&target, read = option.read](const std::string& given) {
    const bool percent = given.ends_with('%');
    read(percent ? given.substr(0, given.size() - 1) : given);
    const double value = target.value_or(0) / (percent ? 100 : 1);
    if (value >= 1 && (percent || value != std::floor(value))) {
      refuse("'{}' is neither a whole number of steps nor a share below 1", given);
    }
    target = value;
  };
  return option;
}

void add_model_and_data(Table& table, Settings& o) {
  table.group("Model and data");
  table.add(text("--model", "FOLDER|NAME", o.model, "A Hugging Face folder or hub name"), kOverRun);
  table.add(text("--revision", "NAME", o.revision, "The branch, tag or commit of a hub model (main)"));
  table.add(toggle("--from-scratch", o.from_scratch, "Read only the model's config, and start from random weights"));
  table.add(repeated("--freeze", "GLOB", o.freeze, "Leave tensors with these names as they are; repeatable"), kOverRun);
  table.add_to_loop(repeated("--data", "SOURCE", o.data,
                             "A file, a folder of shards or a hub data set; repeatable, with an optional weight"),
                    kOverEpoch);
  table.add(text("--chat-template", "FILE", o.chat_template, "A Jinja template to use in place of the model's"));
  table.add_to_loop(toggle("--random-data", o.random_data, "Full rows of random tokens instead, for benchmarks"));
  table.add(integer("--seq-len", o.seq_len, 2, 1 << 24,
                    "Tokens a sequence (2048, or more if a row needs it, within the model's limit)"),
            kOverEpoch);
  table.add(
      integer("--batch", o.batch, 1, kMostSequences, "Sequences a step (16, or fewer if the data made them longer)"),
      kOverRun);
  table.add_to_loop(toggle("--no-pack", o.no_pack, "One row a sequence"), kOverEpoch);
  table.add_to_loop(toggle("--no-shuffle", o.no_shuffle, "Keep the file's order"), kOverEpoch);
  table.add(integer("--seed", o.seed, 0, INT64_MAX, "For shuffling, random weights and stochastic rounding (0)"),
            kOverEpoch);
}

void add_lora(Table& table, Settings& o) {
  table.group("LoRA");
  table.add(integer("--lora-rank", o.lora_rank, 0, 4096, "Freeze the model, and train adapters of this rank (0: none)"),
            kOverRun);
  table.add(shown_as_zero(number("--lora-alpha", o.lora_alpha, 1e-6, 1e6,
                                 "Adapters are scaled by this over the rank (twice the rank)")),
            kOverRun);
  table.add(choice<Codes>("--base-dtype", o.base_dtype, {{"nf4", Codes::kNf4}, {"fp8", Codes::kFp8}},
                          "Quantise the frozen projections while loading (as the folder has them)"),
            kOverRun);
  table.add(repeated("--lora-target", "LIST", o.lora_target,
                     "What to adapt, such as q_proj,v_proj, all-linear or experts=4 (attention and dense MLPs)"),
            kOverRun);
  table.add(toggle("--lora-rslora", o.lora_rslora, "Scale by alpha over the square root of the rank"), kOverRun);
  table.add(shown_as_zero(number("--lora-dropout", o.lora_dropout, 0, 0.99, "Of each adapter's input (0)")), kOverRun);
  table.add(repeated("--lora-modules-to-save", "LIST", o.lora_modules_to_save,
                     "Modules to train whole, such as lm_head,embed_tokens"),
            kOverRun);
  table.add_to_loop(toggle("--no-merge", o.no_merge, "Write the adapter, and no merged model"), kOverRanks);
  table.add_to_loop(toggle("--merge", o.merge,
                           "Write the merged model also over a quantised base, and refuse a disk too small for it"),
                    kOverRanks);
}

void add_run(Table& table, Settings& o) {
  table.group("The run");
  table.add_to_loop(text("--out", "FOLDER", o.out, "Where the metrics and the trained model go"));
  table.add_to_loop(integer("--steps", o.steps, 1, kMostCount, "Steps, over as many epochs as they need"), kOverRanks);
  table.add_to_loop(number("--epochs", o.epochs, 1e-6, kMostSequences,
                           "Passes over the data, such as 3 or 0.5 (1); with --steps, the shorter holds"),
                    kOverRanks);
  table.add_to_loop(toggle("--overwrite", o.overwrite, "Start afresh, and replace the results that --out holds"));
  table.add_to_loop(repeated("--track", "wandb|mlflow", o.track, "Also report the metrics there; repeatable"));
  table.add_to_loop(toggle("--no-save", o.no_save, "Write only the metrics"));
  table.add(dtype("--export-dtype", o.export_dtype, "Of the trained model (as the source); fp32 is exact"));
}

void add_checkpoints(Table& table, Settings& o) {
  table.group("Checkpoints (the same command resumes)");
  table.add_to_loop(
      integer("--save-every", o.save_every, 0, kMostCount, "Steps between checkpoints; 0 is none (by time)"),
      kOverRanks);
  table.add_to_loop(
      number("--save-minutes", o.save_minutes, 1e-6, kLargest, "Between checkpoints, without --save-every (30)"));
  table.add_to_loop(integer("--keep-last", o.keep_last, 1, kMostSequences, "Checkpoints to keep (2)"));
  table.add_to_loop(integer("--stop-after", o.stop_after, 1, kMostCount, "Save after this step and exit"), kOverRanks);
  table.add_to_loop(
      toggle("--no-background-save", o.no_background_save, "Wait for each save, and take no memory for a copy"));
  table.add(toggle("--no-save-optimizer", o.no_save_optimizer, "Leave the moments out of checkpoints"));
  table.add(toggle("--no-load-optimizer", o.no_load_optimizer, "Resume with moments of zero"));
  table.add_to_loop(
      toggle("--require-checkpoint", o.require_checkpoint, "Refuse to start unless there is one to resume from"));
  table.add(text("--init-from", "FOLDER", o.init_from,
                 "Start a new run from this checkpoint's weights, or this PEFT adapter"));
  table.add(repeated("--allow-change", "NAME", o.allow_change,
                     "Resume although this setting differs, such as lr; repeatable"));
}

void add_evaluation(Table& table, Settings& o) {
  table.group("Evaluation");
  table.add_to_loop(
      repeated("--eval-data", "SOURCE", o.eval_data, "Rows to measure the loss on, in any form that --data takes"),
      kOverRanks);
  table.add_to_loop(shown_as_zero(number("--eval-split", o.eval_split, 0, 1,
                                         "Or the share of --data to hold out for that, such as 0.02")),
                    kOverEpoch);
  table.add_to_loop(
      integer("--eval-every", o.eval_every, 1, kMostCount, "Steps between evaluations (a tenth of the run)"),
      kOverRanks);
  table.add_to_loop(toggle("--keep-best", o.keep_best, "Also keep the model of the least held-out loss, in best/"),
                    kOverRanks);
}

void add_loss(Table& table, Settings& o) {
  table.group("Loss");
  table.add_to_loop(
      choice<LossKind>("--loss", o.loss, {{"cross-entropy", LossKind::kCrossEntropy}, {"dpo", LossKind::kDpo}},
                       "dpo trains on pairs of a chosen and a rejected answer (cross-entropy)"),
      kOverEpoch);
  table.add_to_loop(number("--dpo-beta", o.dpo_beta, 1e-9, 1e6, "How closely DPO keeps to the first model (0.1)"),
                    kOverRun);
  table.add(number("--balance-loss", o.balance_loss, 0, 1e6,
                   "The weight of the experts' balance loss (as transformers adds it)"),
            kOverRun);
}

void add_optimizer(Table& table, Settings& o) {
  table.group("Optimizer");
  table.add(
      choice<OptimizerKind>("--optimizer", o.optimizer,
                            {{"adamw", OptimizerKind::kAdamW}, {"sgd", OptimizerKind::kSgd}}, "As in PyTorch (adamw)"),
      kOverRun);
  table.add(number("--lr", o.lr, 0, kLargest, "The peak learning rate (2e-5; 2e-4 with LoRA; 3e-4 from scratch)"),
            kOverRun);
  table.add_to_loop(choice<LearningRateShape>("--lr-schedule", o.lr_schedule,
                                              {{"constant", LearningRateShape::kConstant},
                                               {"linear", LearningRateShape::kLinear},
                                               {"cosine", LearningRateShape::kCosine}},
                                              "After the warm-up (cosine)"),
                    kOverRun);
  table.add_to_loop(warmup_option(o.warmup), kOverRun);
  table.add(number("--adam-beta1", o.adam_beta1, 0, 1 - 1e-9, "(0.9)"), kOverRun);
  table.add(number("--adam-beta2", o.adam_beta2, 0, 1 - 1e-9, "(0.999)"), kOverRun);
  table.add(number("--adam-eps", o.adam_eps, 1e-30, kLargest, "(1e-8)"), kOverRun);
  table.add(number("--weight-decay", o.weight_decay, 0, kLargest, "Not for biases and norm weights (0)"), kOverRun);
  table.add(number("--max-grad-norm", o.max_grad_norm, 0, kLargest, "Clip the gradient to this norm; 0 is off (1)"),
            kOverRun);
  table.add(number("--norm-type", o.norm_type, 1, INFINITY, "The p of that norm, or inf (2)"), kOverRun);
}

void add_precision(Table& table, Settings& o) {
  table.group("Precision");
  table.add(dtype("--precision", o.precision, "Of weights and activations (bf16 on a GPU, fp32 on the CPU)"), kOverRun);
  table.add(dtype("--grad-dtype", o.grad_dtype, "Of gradients (the precision up to 16 sequences a rank, then fp32)"));
  table.add(
      choice<MatmulKind>("--matmul", o.matmul, {{"wide", MatmulKind::kWide}, {"fp8", MatmulKind::kFp8}},
                         "The blocks' products: in the precision, or in fp8 on compute capability 8.9 and up (wide)"),
      kOverRanks);
  table.add(number("--loss-scale", o.loss_scale, 1, kLargest, "The first scale of fp16's dynamic scaling (65536)"),
            kOverRanks);
  table.add(
      toggle("--no-master-weights", o.no_master_weights, "Keep no fp32 weights, and round updates stochastically"),
      kOverRun);
  table.add(choice<Moments>("--moments", o.moments,
                            {{"fp32", Moments::kFp32}, {"bf16", Moments::kBf16}, {"int8", Moments::kInt8}},
                            "How AdamW's moments are stored (fp32)"),
            kOverRun);
  table.add(toggle("--deterministic", o.deterministic, "The same bits on every run and under every placement"));
}

void add_placement(Table& table, Settings& o) {
  table.group("Placement");
  table.add(device_option(o.device));
  table.add(size("--gpu-memory", o.gpu_memory, "A hard budget for the device, such as 24GiB (what is free)"));
  table.add(size("--host-memory", o.host_memory, "A hard budget for the host (what is free)"));
  table.add(choice<PolicyKind>("--placement", o.placement,
                               {{"auto", PolicyKind::kAuto}, {"static", PolicyKind::kStatic}},
                               "(auto; static if a fraction is given)"));
  table.add(number("--offload-optim-frac", o.offload_optim_frac, 0, 1,
                   "Share of optimizer state on the host, updated by the CPU"));
  table.add(number("--offload-param-frac", o.offload_param_frac, 0, 1, "Share of weights whose home is the host"));
  table.add(number("--shard-param-frac", o.shard_param_frac, 0, 1,
                   "Share of offloaded or sharded weights released after each use"));
  table.add(text("--offload-dir", "FOLDER", o.offload_dir, "Let what does not fit in memory live on that disk"));
  table.add(
      number("--offload-disk-frac", o.offload_disk_frac, 0, 1, "Share of offloaded bytes whose home is the disk"));
  table.add(size("--disk-space", o.disk_space, "A hard budget for that disk (what is free)"));
  table.add(size("--disk-read-rate", o.disk_read_rate, "What that disk reads in a second, such as 7GB (measured)"));
  table.add(size("--disk-write-rate", o.disk_write_rate, "What it writes in a second (measured)"));
  table.add(toggle("--keep-gathered", o.keep_gathered, "Keep all weights on the device, whatever those two say"));
  table.add(integer("--micro-batch", o.micro_batch, 1, kMostSequences, "The most sequences at once (chosen)"));
  table.add(integer("--layer-major", o.layer_major, 1, 128,
                    "Micro-batches that go through each layer together (chosen; 1 if static)"));
  table.add(choice<RecomputeChoice>(
      "--recompute", o.recompute,
      {{"auto", RecomputeChoice::kAuto}, {"none", RecomputeChoice::kNone}, {"all", RecomputeChoice::kAll}},
      "Of activations (auto)"));
  table.add(integer("--prefetch", o.prefetch, 0, 1024, "Copies that may run ahead of their use (chosen; 3 if static)"));
  table.add(integer("--chunk-size", o.chunk_size, 1, kMostCount, "Elements a chunk (searched)"));
  table.add(integer("--chunk-search-range", o.chunk_search.range, 0, kMostCount,
                    "Elements that the search covers (its start, up to 2^25)"));
  table.add(integer("--chunk-search-interval", o.chunk_search.interval, 1, kMostCount,
                    "Between the sizes that it tries (1024)"));
  table.add(integer("--chunk-search-min", o.chunk_search.minimum, 0, kMostCount, "The least size that it tries (0)"));
}

void add_ranks(Table& table, Settings& o) {
  constexpr int kMostRanks = 1 << 15;
  table.group("Ranks");
  table.add(integer("--nproc", o.nproc, 1, kMostRanks,
                    "Ranks to start on this machine (1; not needed under mpirun or srun)"));
  table.add(integer("--zero", o.zero, 0, 3, "The ZeRO stage (2, and 3 for the weights that the placement releases)"));
  table.add(integer("--tp", o.tp, 1, kMostRanks, "Ranks that split each layer (1)"));
  table.add(toggle("--sequence-parallel", o.sequence_parallel, "Those ranks also split the tokens between products"));
  table.add(integer("--pp", o.pp, 1, kMostRanks, "Pipeline stages (1)"));
  table.add(integer("--ep", o.ep, 1, kMostRanks, "Ranks that a layer's experts are spread over (1)"));
  table.add(number("--timeout", o.timeout, 1, 1e7, "Seconds that a rank may keep the others waiting (1800)"));
}

}  // namespace

Option device_option(std::optional<DeviceKind>& target) {
  return choice<DeviceKind>("--device", target, {{"cuda", DeviceKind::kCuda}, {"cpu", DeviceKind::kCpu}},
                            "(cuda if there is a GPU)");
}

std::vector<Setting> setting_table(Settings& settings) {
  Table table;
  for (const auto add : {add_model_and_data, add_lora, add_run, add_checkpoints, add_evaluation, add_loss,
                         add_optimizer, add_precision, add_placement, add_ranks}) {
    add(table, settings);
  }
  return table.finish();
}

std::map<std::string, std::string> shown_settings(Settings settings, Constancy least) {
  std::map<std::string, std::string> shown;
  for (const Setting& setting : setting_table(settings)) {
    if (setting.constancy >= least) shown[setting.key()] = setting.option.show();
  }
  return shown;
}

}  // namespace spillway

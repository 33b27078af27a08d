// What TRL, axolotl and LLaMA-Factory call our settings.

#include <algorithm>

#include "optim/session/setting_table.h"
#include "runtime/base/error.h"

namespace spillway {
namespace {

struct Names {
  std::string_view ours;
  std::string_view theirs;  // Each between spaces.
};

constexpr Names kNames[] = {
    // NOLINT(modernize-avoid-c-arrays)
    {"--model", " model-name-or-path base-model "},
    {"--data", " dataset-name datasets dataset train-file "},
    {"--eval-data", " test-datasets eval-dataset validation-file "},
    {"--eval-split", " val-set-size val-size "},
    {"--eval-every", " eval-steps "},
    {"--out", " output-dir "},
    {"--overwrite", " overwrite-output-dir "},
    {"--seq-len", " max-length max-seq-length sequence-len cutoff-len "},
    {"--batch", " gradient-accumulation-steps train-batch-size "},
    {"--micro-batch", " per-device-train-batch-size micro-batch-size "},
    {"--no-pack", " packing sample-packing "},
    {"--steps", " max-steps "},
    {"--epochs", " num-train-epochs num-epochs "},
    {"--lr", " learning-rate "},
    {"--lr-schedule", " lr-scheduler-type lr-scheduler "},
    {"--warmup", " warmup-steps warmup-ratio "},
    {"--optimizer", " optim "},
    {"--adam-eps", " adam-epsilon "},
    {"--max-grad-norm", " gradient-clipping "},
    {"--precision", " bf16 fp16 torch-dtype dtype "},
    {"--recompute", " gradient-checkpointing "},
    {"--base-dtype", " load-in-4bit load-in-8bit quantization-bit bnb-4bit-quant-type "},
    {"--lora-rank", " lora-r use-peft adapter "},
    {"--lora-target",
     " lora-target-modules target-modules lora-target-linear target-parameters lora-target-parameters "},
    {"--lora-rslora", " use-rslora peft-use-rslora "},
    {"--lora-modules-to-save", " modules-to-save additional-target "},
    {"--init-from", " lora-model-dir adapter-name-or-path "},
    {"--save-every", " save-steps "},
    {"--keep-last", " save-total-limit "},
    {"--keep-best", " load-best-model-at-end "},
    {"--require-checkpoint", " resume-from-checkpoint "},
    {"--track", " report-to wandb-project use-wandb use-mlflow "},
    {"--loss", " rl loss-type stage "},
    {"--dpo-beta", " beta rl-beta pref-beta "},
    {"--revision", " model-revision revision-of-model "},
    {"--chat-template", " chat-template-path chat-template-jinja "},
    {"--zero", " deepspeed fsdp "},
    {"--nproc", " nproc-per-node num-processes "},
    {"--tp", " tensor-parallel-size "},
};

}  // namespace

std::string advice_on(const std::string& flag, std::span<const std::string> known) {
  std::string word = flag.substr(std::min(flag.size(), flag.find_first_not_of('-')));
  std::ranges::replace(word, '_', '-');
  for (const auto& [ours, theirs] : kNames) {
    if (theirs.find(" " + word + " ") != std::string_view::npos && std::ranges::count(known, ours) > 0) {
      return fmt::format(" Spillway's setting for that is {}; docs/migrating.md compares them.", ours);
    }
  }
  return suggestion(flag, known);
}

}  // namespace spillway

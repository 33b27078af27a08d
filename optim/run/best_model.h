#pragma once

#include "optim/run/exporter.h"
#include "optim/run/run_folder.h"

namespace spillway {

// --keep-best: the weights of the least held-out loss so far, as a model or, under LoRA, as an adapter.
class BestModel {
 public:
  // A loss that an earlier process recorded stands, if it is of the same `evaluation_data`. All must outlive it.
  BestModel(const Blueprint& blueprint, const Exporter& exporter, const RunFolder& folder, std::string evaluation_data);

  static ExportFolders folders(const Settings& options, const RunFolder& folder);

  // All ranks call it with each evaluation.
  void consider(Session& session, double loss);

 private:
  const Blueprint& blueprint_;
  const Exporter& exporter_;
  const RunFolder& folder_;
  std::string evaluation_data_;
  double least_loss_ = INFINITY;
};

}  // namespace spillway

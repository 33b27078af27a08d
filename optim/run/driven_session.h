#pragma once

#include "optim/run/exporter.h"
#include "optim/run/loader.h"
#include "optim/run/run_settings.h"
#include "placement/trace/trace_report.h"

namespace spillway {

// One row. `targets[i]` follows `tokens[i]`, and its loss counts `weights[i]` times. A target of -100 is none.
struct Datum {
  std::span<const int32_t> tokens;
  std::span<const int32_t> targets;
  std::span<const float> weights;
};

// A session over a Hugging Face model, for a loop that its user writes. With several ranks, all make the same calls.
// A Refusal leaves everything as it was. After an error that may have left the state half changed, such as one of the
// disk in an update, only resume() works.
class DrivenSession {
 public:
  // Plans, allocates, and loads the model or --init-from. Settings of `train`'s loop have no effect, and `batch` only
  // guides the plan. `chat_tokens` are those of the chats that will be trained on, if any. The world must outlive it.
  DrivenSession(Settings settings, const Notify& notify, World* world = nullptr, const ChatTokens& chat_tokens = {});

  // Both take any number of rows. The log-probabilities are those of all rows' tokens, end to end.
  PassResult forward(std::span<const Datum> data, PassOptions options = {});
  PassResult forward_backward(std::span<const Datum> data, PassOptions options = {.dropout = true});

  // Without a rate, at that of the settings.
  UpdateResult update(std::optional<double> learning_rate = std::nullopt);

  // Adds checkpoints/step-N to the folder, and returns its path. It replaces one of that step only with `overwrite`.
  std::filesystem::path save(const std::filesystem::path& folder, bool overwrite = false);
  // From a checkpoint, or a folder's newest, also one of `train`. It drops gradients that wait for an update.
  void resume(const std::filesystem::path& checkpoint);

  // It replaces a model or an adapter only with `overwrite`, and never the source.
  void export_to(const ExportFolders& folders, bool overwrite = false);

  // For plan_text() and plan_json(), and for trace_text() and trace_page().
  const Blueprint& blueprint() const { return *blueprint_; }
  TraceReport trace() const;

  Session& session() { return *session_; }

 private:
  std::vector<Sequence> packed(std::span<const Datum> data) const;
  template <class Body>
  decltype(auto) keeping_state_whole(const Body& body);

  std::unique_ptr<Blueprint> blueprint_;
  SourceModel::Weights weights_;
  Loader loader_;
  Exporter exporter_;
  RunSettings settings_;
  std::unique_ptr<Session> session_;
  bool torn_ = false;
};

}  // namespace spillway

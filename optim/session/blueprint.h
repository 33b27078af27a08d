#pragma once

#include <memory>

#include "optim/session/session.h"
#include "optim/session/source_model.h"
#include "placement/policy/static_policy.h"
#include "runtime/host/parallel.h"

namespace spillway {

// A run's flags turned into a model, a step, a machine and budgets. Nothing large is allocated until make_session().
class Blueprint {
 public:
  enum class Purpose : uint8_t { kPlan, kRun };

  // All that a machine has for the run, and the ranks that share it.
  struct Host {
    int64_t bytes = 0;
    int ranks = 1;
  };

  // To plan, only the model's config is needed, nothing is written, and the machine may be another.
  // To run on several ranks, each makes a blueprint with the world, which must outlive it.
  // Without a `model` it opens the one that the settings name.
  Blueprint(Settings options, Purpose purpose, Notify notify, World* world = nullptr,
            std::shared_ptr<const SourceModel> model = nullptr);

  // With the defaults for the device, the sequence length, the types, the learning rate and the policy filled in.
  const Settings& options() const { return options_; }
  const SourceModel& model() const { return *model_; }
  const ModelConfig& config() const { return model_->config(); }
  const Machine& machine() const { return machine_; }  // One rank's share.
  const Host& host() const { return host_; }
  const TrainingStep& step() const { return *step_; }
  Backend& backend() const { return *backend_; }  // Only for Purpose::kRun.
  const Notify& notify() const { return notify_; }
  World& world() const { return world_; }
  int64_t probe_peak() const { return probe_peak_; }  // The process's peak on the host, if measuring the rates set it.

  PlacementProblem problem() const { return {*step_, machine_, budget_}; }
  FixedChoices fixed_choices() const;
  Fractions fractions() const;

  // By the policy that the flags ask for. Refuses if nothing fits.
  Plan plan() const;

  SourceModel::Weights open_weights() const { return model_->open_weights(options_, step_->graph()); }

  // Allocates the plan's memory. The weights are still zero. The session must not outlive the blueprint.
  std::unique_ptr<Session> make_session(Plan plan, int64_t total_steps, ExecutorOptions executor = {});

 private:
  void choose_machine(Purpose purpose);
  void choose_disk();
  void measure_machine();
  void share_machine();
  void choose_budget();
  void complete_precision(Settings& options) const;
  std::unique_ptr<TrainingStep> build_step(const Settings& options, int rank) const;
  bool surely_fits(Settings changed) const;
  std::string advice() const;
  std::string disk_offer() const;
  void check_disk(const Plan& plan) const;
  template <class Policy>
  Placement choose_placement(const Policy& policy) const;

  Settings asked_;
  Settings options_;
  Purpose purpose_;
  Notify notify_;
  std::unique_ptr<World> lone_world_ = make_lone_world();
  World& world_;
  MeshShape shape_;
  ThreadLimit threads_;
  std::shared_ptr<const SourceModel> model_;
  std::unique_ptr<Backend> backend_;
  std::shared_ptr<Groups> groups_;
  int64_t probe_peak_ = 0;
  Machine machine_;
  Host host_;
  Budget budget_;
  std::string host_limit_source_;
  std::unique_ptr<TrainingStep> step_;
};

}  // namespace spillway

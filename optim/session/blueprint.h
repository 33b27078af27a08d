#pragma once

#include <memory>

#include "models/model_config.h"
#include "optim/data/dataset.h"
#include "optim/session/session.h"
#include "optim/session/settings.h"
#include "placement/policy/static_policy.h"
#include "runtime/host/parallel.h"

namespace spillway {

// A run's flags turned into a model, a step, a machine and budgets. Nothing large is allocated until make_session().
class Blueprint {
 public:
  enum class Purpose : uint8_t { kPlan, kRun };

  // To plan, only the model's config is needed, nothing is written, and the machine may be another.
  // To run on several ranks, each makes a blueprint with the world, which must outlive it.
  // `own_model` stands in for the folder that --model would name; open_weights() and open_data() then have none.
  Blueprint(Settings options, Purpose purpose, Notify notify, World* world = nullptr,
            const ModelConfig* own_model = nullptr);

  // With the defaults for the device, the sequence length, the types, the learning rate and the policy filled in.
  const Settings& options() const { return options_; }
  const std::filesystem::path& model_folder() const { return model_folder_; }
  const ModelConfig& config() const { return config_; }
  const Machine& machine() const { return machine_; }
  const TrainingStep& step() const { return *step_; }
  Backend& backend() const { return *backend_; }  // Only for Purpose::kRun.
  const Notify& notify() const { return notify_; }
  World& world() const { return world_; }

  PlacementProblem problem() const { return {*step_, machine_, budget_}; }
  FixedChoices fixed_choices() const;
  Fractions fractions() const;

  // By the policy that the flags ask for. Refuses if nothing fits.
  Plan plan() const;

  DataOptions data_options(const std::filesystem::path& file) const;
  Dataset open_data() const;

  // The model's weights, checked, or random ones from the seed.
  struct Weights {
    std::unique_ptr<TensorSource> source;
    DType stored_type = DType::kFp32;
  };
  Weights open_weights() const;

  // Allocates the plan's memory. The weights are still zero. The session must not outlive the blueprint.
  std::unique_ptr<Session> make_session(Plan plan, int64_t total_steps, ExecutorOptions executor = {});

 private:
  void choose_machine(Purpose purpose);
  void share_machine();
  void choose_budget();
  Graph build_graph(const Mesh& mesh) const;
  void build_step(Purpose purpose);
  template <class Policy>
  Placement choose_placement(const Policy& policy) const;

  Settings options_;
  Notify notify_;
  std::unique_ptr<World> lone_world_ = make_lone_world();
  World& world_;
  MeshShape shape_;
  ThreadLimit threads_;
  std::filesystem::path model_folder_;
  ModelConfig config_;
  std::unique_ptr<Backend> backend_;
  Machine machine_;
  Budget budget_;
  std::string host_limit_source_;
  std::unique_ptr<TrainingStep> step_;
};

}  // namespace spillway

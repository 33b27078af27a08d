#include "tools/track/tracked_training.h"

#include <nlohmann/json.hpp>
#include <optional>

#include "optim/data/python.h"
#include "runtime/ranks/together.h"

namespace spillway {
namespace {

std::string text_of(const nlohmann::json& json) {
  return json.dump(-1, ' ', false, nlohmann::json::error_handler_t::replace);
}

// The trackers' clients, in a Python process. optim/data/python/spillway_python/track.py describes the requests.
class Trackers {
 public:
  Trackers(const Settings& settings, const Notify& notify)
      : notify_(notify), python_(std::in_place, DataOptions{}, notify) {
    python_->send("track", {"check", text_of(settings.track)});
    python_->receive();
  }

  // Training does not wait for the answer, which is read before the next request.
  void post(std::string_view request, std::string_view payload) {
    collect();
    if (python_) python_->send("track", {request, payload});
    is_unanswered_ = python_.has_value();
  }

  void finish(std::string_view outcome) {
    post("finish", outcome);
    collect();
  }

 private:
  void collect() {
    try {
      if (std::exchange(is_unanswered_, false)) python_->receive();
    } catch (const Error& error) {
      notify_(fmt::format("warning: --track has stopped, and metrics.jsonl goes on: {}", error.what()));
      python_.reset();
    }
  }

  Notify notify_;
  std::optional<data::Python> python_;
  bool is_unanswered_ = false;
};

}  // namespace

bool train_tracked(const Settings& settings, World& world, const Notify& notify, TrainObserver observer) {
  std::optional<Trackers> trackers;
  on_first_rank(world, [&] {
    if (!settings.track.empty()) trackers.emplace(settings, notify);
  });
  if (!trackers) return train(settings, world, notify, observer);

  observer.on_start = [&, next = observer.on_start](const auto& shown, int64_t step, int64_t total_steps) {
    trackers->post("start", text_of({{"folder", settings.out.string()}, {"settings", shown}, {"step", step}}));
    if (next) next(shown, step, total_steps);
  };
  observer.on_metrics = [&, next = observer.on_metrics](const std::string& line) {
    trackers->post("log", line);
    if (next) next(line);
  };
  try {
    const bool finished = train(settings, world, notify, observer);
    trackers->finish(finished ? "finished" : "stopped");
    return finished;
  } catch (const Error&) {
    trackers->finish("failed");
    throw;
  }
}

}  // namespace spillway

#include <nanobind/ndarray.h>
#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/function.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "optim/data/hub.h"
#include "optim/run/driven_session.h"
#include "optim/run/plan_report.h"
#include "tools/python/native/bindings.h"

namespace spillway::python {
namespace {

namespace fs = std::filesystem;

template <class T>
using Input = nb::ndarray<const T, nb::ndim<1>, nb::c_contig, nb::device::cpu>;
using Ids = std::vector<int32_t>;
using Output = nb::ndarray<nb::numpy, float, nb::ndim<1>>;

template <class T>
std::span<const T> span_of(const Input<T>& array) {
  return {array.data(), array.size()};
}

Output to_array(std::vector<float> values) {
  auto* held = new std::vector<float>(std::move(values));
  const nb::capsule owner(held, [](void* pointer) noexcept { delete static_cast<std::vector<float>*>(pointer); });
  return {held->data(), {held->size()}, owner};
}

// The rows lie end to end.
std::vector<Datum> cut(Datum all, std::span<const int64_t> lengths) {
  std::vector<Datum> data;
  for (const size_t length : lengths) {
    if (length > std::min({all.tokens.size(), all.targets.size(), all.weights.size()})) fail("the rows are too short");
    data.push_back({all.tokens.first(length), all.targets.first(length), all.weights.first(length)});
    all = {all.tokens.subspan(length), all.targets.subspan(length), all.weights.subspan(length)};
  }
  return data;
}

// It can be closed before Python drops the object, and without the GIL, which its threads may need to notify.
class OpenSession {
 public:
  OpenSession(const Settings& settings, const Notify& notify, const JoinedWorld* joined, const Ids& ends_of_turn,
              const Ids& markup)
      : driven_(std::make_unique<DrivenSession>(settings, notify, joined != nullptr ? joined->world.get() : nullptr,
                                                ChatTokens{ends_of_turn, markup})) {}

  void close() { driven_.reset(); }

  DrivenSession* operator->() const {
    if (!driven_) fail("the session is closed");
    return driven_.get();
  }

 private:
  std::unique_ptr<DrivenSession> driven_;
};

nb::tuple run_pass(const OpenSession& open, const Input<int32_t>& tokens, const Input<int32_t>& targets,
                   const Input<float>& weights, const Input<int64_t>& lengths, bool backward, bool dropout,
                   const std::function<bool()>& interrupted) {
  const std::vector<Datum> data = cut({span_of(tokens), span_of(targets), span_of(weights)}, span_of(lengths));
  PassResult result = [&] {
    const nb::gil_scoped_release without_gil;
    const PassOptions options{.dropout = dropout, .interrupted = interrupted};
    return backward ? open->forward_backward(data, options) : open->forward(data, options);
  }();
  return nb::make_tuple(result.loss, to_array(std::move(result.log_probabilities)), result.balance_loss);
}

int64_t steps(const OpenSession& open) { return open->session().progress().steps; }

auto update(const OpenSession& open, std::optional<double> learning_rate) {
  const UpdateResult result = open->update(learning_rate);
  return std::tuple(steps(open), result.gradient_norm, result.learning_rate, result.loss_scale, result.skipped);
}

void export_to(const OpenSession& open, const std::string& model, const std::string& adapter, bool overwrite) {
  open->export_to({model, adapter}, overwrite);
}

auto plan(const OpenSession& open) {
  const Plan& plan = open->session().plan();
  return std::pair(plan_text(open->blueprint(), plan), plan_json(open->blueprint(), plan));
}

auto trace(const OpenSession& open) {
  const TraceReport report = open->trace();
  return std::pair(trace_text(report), trace_page(report));
}

auto find_tokenizer(const Settings& settings, const Notify& notify) {
  return std::pair(resolve_model(settings.model, settings.revision, false, notify).folder.string(),
                   settings.chat_template.string());
}

auto tokenizer_of(const OpenSession& open) {
  const Blueprint& blueprint = open->blueprint();
  if (blueprint.config().masked_lm) refuse("this model predicts hidden tokens, not the next; make its Datums yourself");
  return std::pair(blueprint.model().folder().string(), blueprint.options().chat_template.string());
}

}  // namespace

void bind_session(nb::module_& module) {
  nb::class_<OpenSession>(module, "Session")
      .def(nb::init<const Settings&, const Notify&, const JoinedWorld*, const Ids&, const Ids&>(), nb::arg("settings"),
           nb::arg("notify"), nb::arg("world").none(), nb::arg("ends_of_turn"), nb::arg("markup"), WithoutGil())
      .def("close", &OpenSession::close, WithoutGil())
      .def("run_pass", run_pass)
      .def("update", update, nb::arg("lr").none(), WithoutGil())
      .def(
          "drop_gradients", [](const OpenSession& open) { open->session().drop_gradients(); }, WithoutGil())
      .def("steps", steps)
      .def("sequence_length", [](const OpenSession& open) { return open->blueprint().step().sequence_length(); })
      .def(
          "save",
          [](const OpenSession& open, const fs::path& folder, bool overwrite) { return open->save(folder, overwrite); },
          WithoutGil())
      .def(
          "resume", [](const OpenSession& open, const fs::path& folder) { open->resume(folder); }, WithoutGil())
      .def("export", export_to, WithoutGil())
      .def("plan", plan, WithoutGil())
      .def("trace", trace, WithoutGil())
      .def("find_tokenizer", tokenizer_of);
  module.def("find_tokenizer", find_tokenizer, WithoutGil());
}

}  // namespace spillway::python

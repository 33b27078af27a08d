#include "optim/run/run_results.h"

#include "models/hf/quantised_base.h"
#include "runtime/ranks/together.h"

namespace spillway {

// A quantised base is chosen for lack of room, and its merged model is several times its size.
bool writes_merged_model(const Blueprint& blueprint) {
  const Settings& options = blueprint.options();
  const bool quantised = has_codes(blueprint.step().graph()) && !blueprint.model().precasts_base(options);
  return options.merge || (!options.no_merge && !quantised);
}

ExportFolders results_of(const Blueprint& blueprint, const RunFolder& folder) {
  if (blueprint.options().lora_rank == 0) return {folder.final_model()};
  return {writes_merged_model(blueprint) ? folder.final_model() : "", folder.adapter(), !blueprint.options().merge};
}

void write_results(const Blueprint& blueprint, const Exporter& exporter, Session& session, const RunFolder& folder) {
  const ExportFolders results = results_of(blueprint, folder);
  on_first_rank(blueprint.world(), [&] { folder.make_way_for({results.model, results.adapter}, blueprint.notify()); });
  const bool has_model = exporter.write(session, results);
  on_first_rank(blueprint.world(), [&] {
    folder.record_results({has_model ? results.model : "", results.adapter});
    if (!has_model) folder.record_no_model(blueprint.notify());
  });
  if (results.model.empty()) {
    blueprint.notify()(
        fmt::format("`spillway export {} --out FOLDER` writes the merged model.", folder.path().string()));
  }
}

std::string describe_results(const RunFolder& folder) {
  if (std::filesystem::exists(folder.final_model()))
    return fmt::format("its model is {}", folder.final_model().string());
  return fmt::format("its adapter is {}, and `spillway export` merges that", folder.adapter().string());
}

}  // namespace spillway

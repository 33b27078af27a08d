#include "optim/run/best_model.h"

#include "runtime/io/json.h"
#include "runtime/io/replace.h"

namespace spillway {

BestModel::BestModel(const Blueprint& blueprint, const Exporter& exporter, const RunFolder& folder,
                     std::string evaluation_data)
    : blueprint_(blueprint), exporter_(exporter), folder_(folder), evaluation_data_(std::move(evaluation_data)) {
  if (!blueprint.options().keep_best) return;
  on_first_rank(blueprint.world(), [&] {
    if (!std::filesystem::exists(folder.best_record()) || !std::filesystem::exists(folder.best_model())) return;
    const Json record = Json::read(folder.best_record());
    if (record["eval_data"].text() == evaluation_data_) least_loss_ = record["eval_loss"].number();
  });
  least_loss_ = all_gather_value(blueprint.world(), least_loss_).front();
}

ExportFolders BestModel::folders(const Settings& options, const RunFolder& folder) {
  if (!options.keep_best) return {};
  return options.lora_rank > 0 ? ExportFolders{.adapter = folder.best_model()}
                               : ExportFolders{.model = folder.best_model()};
}

void BestModel::consider(Session& session, double loss) {
  const int64_t step = session.progress().steps;
  if (!blueprint_.options().keep_best || step == 0 || !(loss < least_loss_)) return;
  least_loss_ = loss;
  on_first_rank(blueprint_.world(), [&] { folder_.make_way_for({folder_.best_model()}, blueprint_.notify()); });
  exporter_.write(session, folders(blueprint_.options(), folder_));
  on_first_rank(blueprint_.world(), [&] {
    replace_file(folder_.best_record(), fmt::format(R"({{"step": {}, "eval_loss": {}, "eval_data": "{}"}}{})", step,
                                                    loss, evaluation_data_, '\n'));
    folder_.record_results({folder_.best_model()});
  });
}

}  // namespace spillway

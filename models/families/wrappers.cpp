#include "models/families/wrappers.h"

#include <nlohmann/json.hpp>

#include "models/hf/config_values.h"

namespace spillway::families {

Decoder wrap(Decoder text, const Wrapper& wrapper, const Json& config) {
  if (const Json cap = config["text_config"]["final_logit_softcapping"]; wrapper.type == "gemma3" && cap.is_set())
    cap.reject("transformers does not apply it in a Gemma 3 that sees; set it to null");
  text.architecture = wrapper.architecture;

  TensorNames& names = text.names;
  const std::string body = "model.language_model.";
  names.embedding.replace(0, names.body.size(), body);
  for (std::string& table : names.other_token_tables) table.replace(0, names.body.size(), body);
  names.body = body;
  names.renamings = {{body, "language_model.model."}, {body, "language_model."}, {"lm_head", "language_model.lm_head"}};
  names.exports_as_stored = true;

  // transformers goes by the outer key. Older folders have only the inner one, or leave it to the language model.
  if (const Json tied = config["tie_word_embeddings"]; tied.exists()) names.tied = is_on(tied);
  text.respell = [tied = names.tied](nlohmann::json& exported) { exported["tie_word_embeddings"] = tied; };
  return text;
}

}  // namespace spillway::families

#include "runtime/base/encoding.h"

namespace spillway {

std::string_view name_of(Codes codes) {
  if (codes == Codes::kNf4) return "nf4";
  if (codes == Codes::kFp8) return "fp8";
  return codes == Codes::kMxfp4 ? "mxfp4" : "plain";
}

}  // namespace spillway

#include "runtime/graph/op.h"

#include "runtime/base/error.h"

namespace spillway {

void Op::backward(Backward& /*backward*/, const Node& /*node*/) const { fail("{} has no derivative", name()); }

}  // namespace spillway

#pragma once

#include <nanobind/nanobind.h>

#include <memory>

#include "runtime/ranks/world.h"

namespace spillway::python {

namespace nb = nanobind;

using WithoutGil = nb::call_guard<nb::gil_scoped_release>;

// The job of a worker process, which can be left before Python drops the object.
struct JoinedWorld {
  std::unique_ptr<World> world;
};

void bind_settings(nb::module_& module);
void bind_session(nb::module_& module);

}  // namespace spillway::python

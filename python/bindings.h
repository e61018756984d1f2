#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include "base/file.h"
#include "base/interrupt.h"
#include "base/system.h"

namespace bitsmith {

namespace nb = nanobind;

// Runs `work` without the GIL. What a signal handler raises meanwhile, such as KeyboardInterrupt, stops it.
template <class Work>
auto without_gil(const Work& work) {
  const nb::gil_scoped_release released;
  const InterruptScope interrupts([next_check = monotonic_seconds() + 0.05]() mutable {
    // Taking the GIL can mean waiting for another thread, so it is not done at every step.
    if (monotonic_seconds() < next_check) return false;
    next_check = monotonic_seconds() + 0.05;
    const nb::gil_scoped_acquire held;
    if (PyErr_CheckSignals() != 0) throw nb::python_error();
    return false;
  });
  struct Finish {
    ~Finish() { forget_failed_reads(); }
  } const finish;
  return work();
}

void bind_text(nb::module_& module);
void bind_generation(nb::module_& module);

}  // namespace bitsmith

// The native half of the Python package. python/bitsmith gives it mlx-lm's shape.

#include <nlohmann/json.hpp>

#include "base/error.h"
#include "base/open_files.h"
#include "base/units.h"
#include "base/version.h"
#include "bindings.h"
#include "cli/command.h"
#include "corpus/arrow_rows.h"
#include "workflow/build_job.h"
#include "workflow/eval_job.h"
#include "workflow/quantize_job.h"

namespace bitsmith {

namespace {

void translate_error(const std::exception_ptr& thrown, void*) {
  try {
    std::rethrow_exception(thrown);
  } catch (const Error& error) {
    PyObject* type = error.kind() == ErrorKind::kIo            ? PyExc_OSError
                     : error.kind() == ErrorKind::kNetwork     ? PyExc_ConnectionError
                     : error.kind() == ErrorKind::kInterrupted ? PyExc_KeyboardInterrupt
                                                               : PyExc_ValueError;
    PyErr_Format(type, "%s", error.what());  // unlike PyErr_SetString, it survives bytes that are not UTF-8
  }
}

// Gives `job.run(threads, device)`, which returns the result as JSON text.
template <class Job, class Result>
nb::class_<Job> bind_job(nb::module_& module, const char* name, Result (*run)(const Job&, Backend&),
                         Json (*to_json)(const Result&)) {
  nb::class_<Job> type(module, name);
  type.def(nb::init<>()).def("run", [run, to_json](const Job& job, int threads, const std::string& device) {
    return without_gil([&] {
      ThreadPool pool(threads);
      const Result result = run(job, *make_backend(device, pool));
      check_mapped_files();
      return dump_json(to_json(result));
    });
  });
  return type;
}

void bind_conversion_jobs(nb::module_& module) {
  bind_job(module, "QuantizeJob", run_quantize, report_json)
      .def_rw("source", &QuantizeJob::source)
      .def_rw("revision", &QuantizeJob::revision)
      .def_rw("output", &QuantizeJob::output)
      .def_rw("adapter", &QuantizeJob::adapter)
      .def_rw("repo", &QuantizeJob::repo)
      .def_rw("base_model", &QuantizeJob::base_model)
      .def_rw("probes", &QuantizeJob::probes)
      .def_rw("probe_tokens", &QuantizeJob::probe_tokens)
      .def_rw("recipe", &QuantizeJob::recipe)
      .def_rw("bits", &QuantizeJob::bits)
      .def_rw("group_size", &QuantizeJob::group_size)
      .def_rw("method", &QuantizeJob::method)
      .def_rw("calibration", &QuantizeJob::calibration)
      .def_rw("calibration_tokens", &QuantizeJob::calibration_tokens)
      .def_rw("target_bytes", &QuantizeJob::target_bytes)
      .def_rw("max_decode_bytes", &QuantizeJob::max_decode_bytes)
      .def_rw("target_bits_per_weight", &QuantizeJob::target_bits_per_weight)
      .def_rw("overrides", &QuantizeJob::overrides)
      .def_rw("dtype", &QuantizeJob::dtype)
      .def_rw("max_memory", &QuantizeJob::max_memory)
      .def_rw("keep_mtp", &QuantizeJob::keep_mtp)
      .def_rw("keep_vision", &QuantizeJob::keep_vision)
      .def_rw("text_only", &QuantizeJob::text_only)
      .def_rw("overwrite", &QuantizeJob::overwrite)
      .def_rw("dry_run", &QuantizeJob::dry_run);
  bind_job(module, "BuildJob", run_build, build_json)
      .def_rw("model", &BuildJob::model)
      .def_rw("target_sizes", &BuildJob::target_sizes)
      .def_rw("target_bits_per_weight", &BuildJob::target_bits_per_weight)
      .def_rw("writer", &BuildJob::writer)
      .def_rw("text", &BuildJob::text)
      .def_rw("compare", &BuildJob::compare)
      .def_rw("max_tokens", &BuildJob::max_tokens)
      .def_rw("context", &BuildJob::context);
  bind_job(module, "ConvertJob", run_convert, report_json)
      .def_rw("source", &ConvertJob::source)
      .def_rw("revision", &ConvertJob::revision)
      .def_rw("output", &ConvertJob::output)
      .def_rw("quantize", &ConvertJob::quantize)
      .def_rw("dequantize", &ConvertJob::dequantize)
      .def_rw("bits", &ConvertJob::bits)
      .def_rw("group_size", &ConvertJob::group_size)
      .def_rw("dtype", &ConvertJob::dtype)
      .def_rw("method", &ConvertJob::method);
  module.def("parse_size", &parse_size);
}

void bind_eval_job(nb::module_& module) {
  nb::enum_<Activations>(module, "Activations").value("FLOAT", Activations::kFloat).value("INT8", Activations::kInt8);
  nb::class_<EvalSettings>(module, "EvalSettings")
      .def_rw("text_files", &EvalSettings::text_files)
      .def_rw("task_files", &EvalSettings::task_files)
      .def_rw("context", &EvalSettings::context)
      .def_rw("max_tokens", &EvalSettings::max_tokens)
      .def_rw("max_items", &EvalSettings::max_items)
      .def_rw("activations", &EvalSettings::activations);
  bind_job(module, "EvalJob", run_eval, eval_result_json)
      .def_rw("adapter", &EvalJob::adapter)
      .def_rw("max_memory", &EvalJob::max_memory)
      .def_rw("dry_run", &EvalJob::dry_run)
      .def_rw("models", &EvalJob::models)
      .def_rw("teacher", &EvalJob::teacher)
      .def_rw("settings", &EvalJob::settings)
      .def_rw("use_cache", &EvalJob::use_cache)
      .def_rw("chart", &EvalJob::chart)
      .def_rw("overwrite", &EvalJob::overwrite)
      .def_rw("update_card", &EvalJob::update_card);
}

void bind_command_line(nb::module_& module) {
  module.def("run_command_line", [](const std::vector<nb::bytes>& arguments) {
    std::vector<const char*> argv = {"bitsmith"};
    for (const nb::bytes& argument : arguments) argv.push_back(argument.c_str());
    const nb::gil_scoped_release released;
    return run_command_line(static_cast<int>(argv.size()), argv.data());
  });
}

}  // namespace

}  // namespace bitsmith

NB_MODULE(_core, module) {
  bitsmith::raise_open_file_limit();
  nanobind::set_leak_warnings(false);  // a model that a script holds until it exits is no leak
  nanobind::register_exception_translator(bitsmith::translate_error);
  module.attr("version") = bitsmith::version();
  // Then the package's `parquet` extra is all that a Parquet file needs.
  const nanobind::object python = nanobind::module_::import_("sys").attr("executable");
  if (nanobind::bool_(python)) {
    bitsmith::set_default_python(nanobind::bytes(nanobind::module_::import_("os").attr("fsencode")(python)).c_str());
  }
  bitsmith::bind_text(module);
  bitsmith::bind_generation(module);
  bitsmith::bind_conversion_jobs(module);
  bitsmith::bind_eval_job(module);
  bitsmith::bind_command_line(module);
}

// The native half of the Python package. python/bitsmith gives it mlx-lm's shape.

#include <nlohmann/json.hpp>

#include "backend/mlx/launched_team.h"
#include "backend/mlx/plugin_loader.h"
#include "base/error.h"
#include "base/open_files.h"
#include "base/version.h"
#include "bindings.h"
#include "cli/command.h"
#include "corpus/arrow_rows.h"
#include "job/driver.h"

namespace bitsmith {

namespace {

fs::path path_of(const nb::object& text) {
  return nb::bytes(nb::module_::import_("os").attr("fsencode")(text)).c_str();
}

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

void bind_jobs(nb::module_& module) {
  using Keywords = std::vector<std::pair<std::string, Words>>;
  module.def("run_job", [](const std::string& name, const Keywords& keywords, int threads, const std::string& device) {
    Commands command = 1;
    while (command_name(command) != name) command *= 2;
    Options options(command);
    for (const auto& [keyword, values] : keywords) options.set(keyword, values);
    return without_gil([&] {
      ThreadPool pool(threads);
      const std::unique_ptr<Backend> backend = make_backend(device, pool);
      backend->join(launched_team());
      const Json result = run_job(options, *backend);
      check_mapped_files();
      return dump_json(result["json"]);
    });
  });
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
  if (nanobind::bool_(python)) bitsmith::set_default_python(bitsmith::path_of(python));
  // The package bitsmith-mlx, wherever it is installed.
  const nanobind::object plugin = nanobind::module_::import_("importlib.util").attr("find_spec")("bitsmith_mlx");
  const nanobind::object origin = nanobind::getattr(plugin, "origin", nanobind::none());
  if (!origin.is_none()) bitsmith::set_plugin_folder(bitsmith::path_of(origin).parent_path());
  bitsmith::bind_text(module);
  bitsmith::bind_generation(module);
  bitsmith::bind_jobs(module);
  bitsmith::bind_command_line(module);
}

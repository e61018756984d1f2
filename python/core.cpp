// The native half of the Python package. python/bitsmith gives it mlx-lm's shape.

#include <nanobind/nanobind.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include <mutex>
#include <nlohmann/json.hpp>

#include "base/error.h"
#include "base/interrupt.h"
#include "base/open_files.h"
#include "base/system.h"
#include "base/units.h"
#include "base/version.h"
#include "cli/command.h"
#include "engine/prompt.h"
#include "hub/hub.h"
#include "workflow/build_job.h"
#include "workflow/eval_job.h"
#include "workflow/quantize_job.h"

namespace bitsmith {

namespace {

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
  return work();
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

struct LoadedModel {
  LoadedModel(const fs::path& folder, int threads, const std::string& device)
      : pool(threads), backend(make_backend(device, pool)), model(folder) {}

  ThreadPool pool;
  std::unique_ptr<Backend> backend;
  Model model;
  std::mutex in_use;  // the back end serves one step at a time
};

// One request with an engine of its own, so that Python may interleave several or drop one half way.
class Generation {
 public:
  Generation(LoadedModel& loaded, Tokenizer tokenizer, Request request, const EngineOptions& options)
      : loaded_(loaded),
        tokenizer_(std::move(tokenizer)),
        engine_(loaded.model, make_vocabulary(tokenizer_, loaded.model.config()), *loaded.backend, options) {
    engine_.add(std::move(request));
  }

  std::optional<Event> next() {
    while (true) {
      check_interrupt();
      const std::scoped_lock lock(loaded_.in_use);
      if (engine_.idle()) return std::nullopt;
      if (const std::span<const Event> events = engine_.step(); !events.empty()) return events.front();
    }
  }

 private:
  LoadedModel& loaded_;
  Tokenizer tokenizer_;
  Engine engine_;
};

std::string render_chat(const ChatTemplate& chat_template, std::string_view request_json, bool add_generation_prompt,
                        bool continue_final_message) {
  Json request = parse_python_json(request_json, "the conversation");
  const Json messages = std::move(request["messages"]), tools = std::move(request["tools"]);
  return chat_template.render(messages, {&tools, &request["variables"], add_generation_prompt, continue_final_message});
}

void bind_text(nb::module_& module) {
  const nb::call_guard<nb::gil_scoped_release> no_gil;
  nb::class_<Tokenizer>(module, "Tokenizer")
      .def_static(
          "load", [](const std::string& folder) { return Tokenizer::load(folder); }, no_gil)
      .def(
          "encode",
          [](const Tokenizer& self, std::string_view text, bool add_special) {
            return self.encode(text, add_special ? AddSpecial::kAlways : AddSpecial::kNo);
          },
          no_gil)
      .def(
          "decode",
          [](const Tokenizer& self, const std::vector<Token>& tokens, bool skip_special) {
            return self.decode(tokens, skip_special ? SkipSpecial::kYes : SkipSpecial::kNo);
          },
          no_gil)
      .def("size", &Tokenizer::size)
      .def("token_name", &Tokenizer::token_name)
      .def("find_token", &Tokenizer::find_token)
      .def("bos_token", &Tokenizer::bos_token)
      .def("eos_token", &Tokenizer::eos_token)
      .def("stop_tokens",
           [](const Tokenizer& self) { return std::vector(self.stop_tokens().begin(), self.stop_tokens().end()); });
  nb::class_<ChatTemplate>(module, "ChatTemplate")
      .def_static(
          "load", [](const std::string& folder) { return ChatTemplate::load(folder); }, no_gil)
      .def_static("parse", [](std::string_view source) { return ChatTemplate(source, "chat_template"); })
      .def("source", [](const ChatTemplate& self) { return self.source(); })
      .def("render", &render_chat, no_gil);
}

void bind_requests(nb::module_& module) {
  nb::class_<Sampling>(module, "Sampling")
      .def(nb::init<>())
      .def_rw("temperature", &Sampling::temperature)
      .def_rw("top_p", &Sampling::top_p)
      .def_rw("top_k", &Sampling::top_k)
      .def_rw("min_p", &Sampling::min_p)
      .def_rw("min_tokens_to_keep", &Sampling::min_tokens_to_keep)
      .def_rw("seed", &Sampling::seed)
      .def_rw("logit_bias", &Sampling::logit_bias)
      .def_rw("repetition_penalty", &Sampling::repetition_penalty)
      .def_rw("presence_penalty", &Sampling::presence_penalty)
      .def_rw("frequency_penalty", &Sampling::frequency_penalty)
      .def_rw("repetition_context", &Sampling::repetition_context)
      .def_rw("presence_context", &Sampling::presence_context)
      .def_rw("frequency_context", &Sampling::frequency_context);
  nb::class_<Request>(module, "Request")
      .def(nb::init<>())
      .def_rw("prompt", &Request::prompt)
      .def_rw("max_tokens", &Request::max_tokens)
      .def_rw("sampling", &Request::sampling)
      .def_rw("stop_strings", &Request::stop_strings)
      .def_rw("stop_tokens", &Request::stop_tokens)
      .def_rw("all_logprobs", &Request::all_logprobs);
  nb::class_<Usage>(module, "Usage")
      .def_ro("prompt_tokens", &Usage::prompt_tokens)
      .def_ro("generated_tokens", &Usage::generated_tokens)
      .def_ro("prompt_seconds", &Usage::prompt_seconds)
      .def_ro("decode_seconds", &Usage::decode_seconds);
  nb::class_<Event>(module, "Event")
      .def_ro("token", &Event::token)
      .def_ro("text", &Event::text)
      .def_ro("usage", &Event::usage)
      .def("logprob_bytes",
           [](const Event& self) {
             return nb::bytes(self.all_logprobs.data(), sizeof(float) * self.all_logprobs.size());
           })
      .def("finish_reason", [](const Event& self) -> std::optional<std::string> {
        if (!self.finish) return std::nullopt;
        return self.finish == Finish::kStop ? "stop" : "length";
      });
}

void bind_models(nb::module_& module) {
  nb::class_<LoadedModel>(module, "Model")
      .def("__init__", [](LoadedModel* self, const std::string& folder, int threads, const std::string& device) {
        without_gil([&] { new (self) LoadedModel(folder, threads, device); });
      });
  nb::class_<Generation>(module, "Generation")
      .def(
          "__init__",
          [](Generation* self, LoadedModel& model, const Tokenizer& tokenizer, const Request& request,
             std::optional<int> prefill_step) {
            EngineOptions options;
            if (prefill_step) options.batch.chunk_alone = *prefill_step;
            without_gil([&] { new (self) Generation(model, tokenizer, request, options); });
          },
          nb::arg(), nb::arg(), nb::arg(), nb::arg().none(), nb::keep_alive<1, 2>())
      .def("next", [](Generation& self) { return without_gil([&] { return self.next(); }); });
  module.def("resolve_model", [](const std::string& name, const std::string& revision) {
    return without_gil([&] { return resolve_model(name, {.revision = revision}).string(); });
  });
  module.def("peak_memory_bytes", &peak_memory_bytes);
}

// Gives `job.run(threads, device)`, which returns the result as JSON text.
template <class Job, class Result>
nb::class_<Job> bind_job(nb::module_& module, const char* name, Result (*run)(const Job&, Backend&),
                         Json (*to_json)(const Result&)) {
  nb::class_<Job> type(module, name);
  type.def(nb::init<>()).def("run", [run, to_json](const Job& job, int threads, const std::string& device) {
    return without_gil([&] {
      ThreadPool pool(threads);
      return dump_json(to_json(run(job, *make_backend(device, pool))));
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
      .def_rw("keep_vision", &QuantizeJob::keep_vision)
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
  bitsmith::bind_text(module);
  bitsmith::bind_requests(module);
  bitsmith::bind_models(module);
  bitsmith::bind_conversion_jobs(module);
  bitsmith::bind_eval_job(module);
  bitsmith::bind_command_line(module);
}

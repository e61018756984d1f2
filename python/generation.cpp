#include <mutex>
#include <nlohmann/json.hpp>

#include "adapter/merged_model.h"
#include "base/code_hash.h"
#include "bindings.h"
#include "engine/prompt.h"
#include "engine/snapshot_file.h"
#include "engine/state_layout.h"
#include "grammar/grammar.h"
#include "hub/hub.h"
#include "job/engine_settings.h"
#include "store/model_identity.h"

namespace bitsmith {

namespace {

struct LoadedModel {
  LoadedModel(const fs::path& folder, int threads, const std::string& device)
      : pool(threads),
        backend(make_backend(device, pool)),
        model(folder),
        identity(fmt::format("{} {} {}", model_identity(folder), backend->name(), code_hash())) {}

  ThreadPool pool;
  std::unique_ptr<Backend> backend;
  Model model;
  std::string identity;  // of all that decides the bits of a snapshot
  std::mutex in_use;     // the back end serves one step at a time
};

struct Snapshot {
  std::shared_ptr<const SequenceSnapshot> shared;
};

// Requests with an engine of their own, so that Python may interleave several or drop one half way.
class Generation {
 public:
  Generation(LoadedModel& loaded, std::optional<Tokenizer> tokenizer, const EngineOptions& options)
      : loaded_(loaded),
        tokenizer_(std::move(tokenizer)),
        engine_(loaded.model, tokenizer_ ? make_vocabulary(*tokenizer_) : Vocabulary(), *loaded.backend, options) {}

  RequestId add(const Request& request) { return engine_.add(request); }

  // Those of the next step that has any. Empty once all have ended.
  std::vector<Event> next_events() {
    while (!engine_.idle()) {
      check_interrupt();
      const std::scoped_lock lock(loaded_.in_use);
      const std::span<const Event> events = engine_.step();
      for (const Event& event : events) {
        if (event.error) std::rethrow_exception(event.error);
      }
      if (!events.empty()) return {events.begin(), events.end()};
    }
    return {};
  }

 private:
  LoadedModel& loaded_;
  std::optional<Tokenizer> tokenizer_;
  Engine engine_;
};

// The end of the prompt shows whether a think block is open.
void constrain(Request& request, const GrammarCompiler& compiler, std::string_view schema_json,
               const Tokenizer& tokenizer, std::string_view template_source) {
  const Json schema = parse_json(schema_json, "json_schema");
  const std::string prompt =
      tokenizer.decode(std::span(request.prompt).last(std::min<size_t>(request.prompt.size(), 64)));
  request.grammar = compiler.compile({.schema = &schema}, detect_reply_format(template_source, prompt, &tokenizer));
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
  nb::class_<GrammarCompiler>(module, "GrammarCompiler").def(nb::init<Tokenizer>());
  nb::class_<Request>(module, "Request")
      .def(nb::init<>())
      .def_rw("prompt", &Request::prompt)
      .def_rw("max_tokens", &Request::max_tokens)
      .def_rw("sampling", &Request::sampling)
      .def_rw("stop_strings", &Request::stop_strings)
      .def_rw("stop_tokens", &Request::stop_tokens)
      .def_rw("top_logprobs", &Request::top_logprobs)
      .def_rw("all_logprobs", &Request::all_logprobs)
      .def_rw("keep_snapshot", &Request::keep_snapshot)
      .def("start_from", [](Request& self, const Snapshot& snapshot) { self.start = snapshot.shared; })
      .def("constrain", &constrain, nb::call_guard<nb::gil_scoped_release>());
  nb::class_<Usage>(module, "Usage")
      .def_ro("prompt_tokens", &Usage::prompt_tokens)
      .def_ro("cached_tokens", &Usage::cached_tokens)
      .def_ro("generated_tokens", &Usage::generated_tokens)
      .def_ro("prompt_seconds", &Usage::prompt_seconds)
      .def_ro("decode_seconds", &Usage::decode_seconds);
  nb::class_<Event>(module, "Event")
      .def_ro("id", &Event::id)
      .def_ro("token", &Event::token)
      .def_ro("is_stop_token", &Event::is_stop_token)
      .def_ro("logprob", &Event::logprob)
      .def_ro("from_draft", &Event::from_draft)
      .def("snapshot",
           [](const Event& self) { return self.snapshot ? std::optional(Snapshot{self.snapshot}) : std::nullopt; })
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

void bind_snapshots(nb::module_& module) {
  const nb::call_guard<nb::gil_scoped_release> no_gil;
  nb::class_<Snapshot>(module, "Snapshot")
      .def("__init__", [](Snapshot* self) { new (self) Snapshot{std::make_shared<const SequenceSnapshot>()}; })
      .def("bytes", [](const Snapshot& self) { return self.shared->state.bytes(); })
      .def(
          "fits",
          [](const Snapshot& self, LoadedModel& loaded) {
            const std::scoped_lock lock(loaded.in_use);
            return StateLayout(loaded.model, *loaded.backend, EngineOptions().activations, self.shared->byte_cache)
                .describes(self.shared->state, std::ssize(self.shared->tokens));
          },
          no_gil)
      .def(
          "save",
          [](const Snapshot& self, const std::string& path, std::string_view note) {
            write_snapshot(path, *self.shared, note);
          },
          no_gil)
      .def_static(
          "load",
          [](const std::string& path) {
            SavedSnapshot saved = read_snapshot(path);
            return std::pair(Snapshot{std::make_shared<const SequenceSnapshot>(std::move(saved.snapshot))},
                             std::move(saved.note));
          },
          no_gil);
}

}  // namespace

void bind_generation(nb::module_& module) {
  bind_requests(module);
  bind_snapshots(module);
  nb::class_<LoadedModel>(module, "Model")
      .def("__init__",
           [](LoadedModel* self, const std::string& folder, int threads, const std::string& device) {
             without_gil([&] { new (self) LoadedModel(folder, threads, device); });
           })
      .def_ro("identity", &LoadedModel::identity);
  nb::class_<EngineSettings>(module, "EngineSettings")
      .def(nb::init<>())
      .def_rw("draft", &EngineSettings::draft)
      .def_rw("draft_model", &EngineSettings::draft_model)
      .def_rw("num_draft_tokens", &EngineSettings::num_draft_tokens)
      .def_rw("kv_bits", &EngineSettings::kv_bits)
      .def_rw("kv_group_size", &EngineSettings::kv_group_size)
      .def_rw("quantized_kv_start", &EngineSettings::quantized_kv_start);
  nb::class_<Generation>(module, "Generation")
      .def(
          "__init__",
          [](Generation* self, LoadedModel& model, const std::optional<Tokenizer>& tokenizer, int batch,
             std::optional<int> prefill_step, const EngineSettings& settings) {
            EngineOptions options{.batch = {.max_running = batch}};
            if (prefill_step) options.batch.chunk_alone = options.batch.chunk_shared = *prefill_step;
            without_gil([&] {
              settings.apply(model.model, model.model.files.folder().string(), options);
              new (self) Generation(model, tokenizer, options);
            });
          },
          nb::arg(), nb::arg().none(), nb::arg(), nb::arg().none(), nb::arg(), nb::keep_alive<1, 2>())
      .def("add", &Generation::add)
      .def("next_events", [](Generation& self) { return without_gil([&] { return self.next_events(); }); });
  module.def("merge_adapter",
             [](const std::string& source, const std::string& adapter, const std::string& folder, int threads) {
               without_gil([&] {
                 ThreadPool pool(threads);
                 write_merged_model(source, Lora(adapter), StepFolder(folder, "", pool), *make_backend("cpu", pool));
               });
             });
  module.def("resolve_model", [](const std::string& name, const std::string& revision) {
    return without_gil([&] { return resolve_model(name, {.revision = revision}).string(); });
  });
  module.def("peak_memory_bytes", &peak_memory_bytes);
}

}  // namespace bitsmith

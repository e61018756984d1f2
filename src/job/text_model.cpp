#include "job/text_model.h"

#include "base/system.h"
#include "base/units.h"
#include "checkpoint/model_writer.h"
#include "checkpoint/stream.h"
#include "corpus/calibration_text.h"
#include "corpus/own_text.h"
#include "corpus/text_reader.h"
#include "job/steps/steps.h"

namespace bitsmith {

namespace {

struct TextOrder {
  std::span<const std::string_view> prompts;
  TextModel model;
};

bool is_quick_build(const Job& job) { return !job.writer && job.calibrates; }
const ModelFiles& writer_shapes(const Job& job) { return job.writer ? job.writer->files() : job.files(); }

Blueprint quick_blueprint(const ModelFiles& source) {
  Recipe recipe = uniform_recipe(4, 64);
  recipe.force_method(Method::kRtn);
  return make_blueprint(recipe, source);
}

int64_t writer_bytes(const Job& job) {
  return is_quick_build(job) ? quick_blueprint(job.files()).bytes() : writer_shapes(job).bytes();
}

// `replies` is how many a writer on the int8 kernels should spread the tokens over. Many short replies fill a large
// batch, and a kill loses only those under way.
TextModel text_model(const Job& job, int64_t tokens, int64_t replies, int64_t float_reply_tokens) {
  if (!job.writer && !job.calibrates) {
    return {{},
            {},
            Activations::kFloat,
            budget_float_writing(job.files(), float_reply_tokens, job.memory_limit),
            tokens,
            float_reply_tokens};
  }
  const int64_t reply_tokens = std::clamp<int64_t>(tokens / replies, 128, 512);
  // The source's headers stay open meanwhile.
  WritingBudget budget = budget_int8_writing(writer_shapes(job), writer_bytes(job) + MemoryModel(job.files()).program,
                                             reply_tokens, tokens, job.memory_limit, job.threads());
  // `build` writes so much that it refuses to do so a layer at a time.
  if (budget.footprint.least_memory > job.memory_limit && !job.options.is(cmd::kBuild)) {
    budget = budget_float_writing(writer_shapes(job), reply_tokens, job.memory_limit);
  }
  return {{}, {}, Activations::kInt8, budget, tokens, reply_tokens};
}

Work writing_work(const Job& job, const TextModel& model) {
  // These cannot be measured ahead, so the docs state them.
  constexpr double kDiskRate = 1e9, kMemoryRatePerThread = 9e9, kMostMemoryRate = 80e9, kDecodeEfficiency = 0.8;
  const ModelConfig& config = writer_shapes(job).config();
  double read = 0;
  for (const TensorInfo& tensor : writer_shapes(job).tensors()) {
    if (tensor.tensor_class == TensorClass::kEmbeddings && !config.tied_embeddings) continue;
    read += real(tensor.parameters()) * share_reached(tensor, model.budget.replies);
  }
  const double tokens = real(model.total_tokens), bytes = real(writer_bytes(job));
  // The last replies end one by one, and share their steps with few others.
  const double steps = tokens / model.budget.replies + real(std::min(model.max_reply_tokens, model.total_tokens));
  const double rate =
      bytes > real(total_memory_bytes()) ? kDiskRate : std::min(job.threads() * kMemoryRatePerThread, kMostMemoryRate);
  // Sampling has one thread.
  Work work{.products = job.threads() * tokens * kLogitCost * config.vocab,
            .waiting = steps * read / parameter_count(writer_shapes(job)) * bytes / rate};
  const bool int8 = is_quick_build(job) || (job.writer && writer_shapes(job).is_affine());
  (int8 ? work.decoding : work.products) +=
      tokens * (real(config.body_multiply_adds()) + real(config.vocab) * config.hidden) / kDecodeEfficiency;
  return work;
}

// `quick` gets the 4-bit build, once there is something for it to write.
std::vector<Sequence> write_or_recall(Job& job, TextOrder order, std::optional<StepFolder>& quick) {
  TextModel& model = order.model;
  if (model.total_tokens == 0) return {};
  const Json key = job.key(changes::kText, {order.prompts.front(), model.total_tokens, model.max_reply_tokens,
                                            is_quick_build(job), job.writer_key});
  const std::vector<Sequence> text = job.remember("text", key, [&](const StepFolder& saved) {
    if (is_quick_build(job) && !quick) {
      const Blueprint blueprint = quick_blueprint(job.files());
      ModelWriter writer(job.files(), blueprint,
                         quick.emplace(job.work->step("quick-build", job.key(changes::kNothing))));
      write_all_tensors(writer, job.backend);
      writer.finish();
    }
    model.folder = quick ? quick->path() : writer_shapes(job).folder();
    if (job.writer) model.reader = job.files().folder();
    return Json(write_text(model, order.prompts, saved, job.backend));
  });
  for (const Sequence& reply : text) check_token_range(reply, job.files().config(), job.source->published_name());
  return text;
}

}  // namespace

JobPhase writing_phase(Job& job, int64_t calibration_tokens, int64_t held_out_tokens,
                       std::function<void(const Sequence&)> take_held_out) {
  constexpr int64_t kSavedBytesPerToken = 24;
  const TextOrder orders[] = {
      {calibration_prompts(),
       calibration_tokens > 0
           ? text_model(job, calibration_tokens, 128, sequence_limit(job.files().config(), calibration_tokens))
           : TextModel{.total_tokens = 0}},
      {evaluation_prompts(), held_out_tokens > 0
                                 ? text_model(job, held_out_tokens, std::ssize(evaluation_prompts()), 512)
                                 : TextModel{.total_tokens = 0}}};
  JobPhase phase = is_quick_build(job) ? quantizing_phase(job, quick_blueprint(job.files())) : JobPhase();
  const std::string who = job.writer ? "--writer" : job.calibrates ? "a 4-bit build" : "the source";
  phase.name = "write";
  phase.detail = fmt::format("{} tokens by {}", format_count(calibration_tokens + held_out_tokens), who);
  phase.activity = "writing text with " + who;
  phase.way_out = fmt::format("give text files with {}{}",
                              held_out_tokens == 0      ? "--calibration"
                              : calibration_tokens == 0 ? "--text"
                                                        : "--calibration and --text",
                              job.options.is(cmd::kEval) ? "" : ", or a smaller model as --writer");
  phase.kept_disk = kSavedBytesPerToken * (calibration_tokens + held_out_tokens);
  phase.footprint.disk = phase.kept_disk + (is_quick_build(job) ? job.folder_bytes(writer_bytes(job)) : 0);
  for (const auto& [prompts, model] : orders) {
    if (model.total_tokens == 0) continue;
    phase.work += writing_work(job, model);
    phase.footprint.least_memory = std::max(phase.footprint.least_memory, model.budget.footprint.least_memory);
    phase.footprint.memory = std::max(phase.footprint.memory, model.budget.footprint.memory);
  }
  phase.run = [&job, orders, take_held_out = std::move(take_held_out)] {
    const std::optional<HubSnapshot> hub = job.writer ? job.writer->hub_origin() : std::nullopt;
    job.text_model = job.writer ? job.writer->published_name() + (hub ? " at " + hub->commit : "")
                                : "a plain 4-bit build of the model";
    std::optional<StepFolder> quick;
    if (std::vector<Sequence> text = write_or_recall(job, orders[0], quick); !text.empty()) job.text = std::move(text);
    Sequence held_out;
    for (const Sequence& reply : write_or_recall(job, orders[1], quick))
      held_out.insert(held_out.end(), reply.begin(), reply.end());
    if (is_quick_build(job)) (quick ? *quick : job.work->step("quick-build", job.key(changes::kNothing))).remove();
    if (!held_out.empty()) take_held_out(held_out);
  };
  return phase;
}

}  // namespace bitsmith

#include "job/writing_phase.h"

#include "base/system.h"
#include "base/units.h"
#include "corpus/text_reader.h"
#include "job/steps/steps.h"
#include "job/written_text.h"

namespace bitsmith {

namespace {

// Adds its cost to the phase. `replies` is how many the tokens should be spread over: many short ones fill a large
// batch, and a kill loses only those under way.
TextModel plan_writing(const Job& job, int64_t tokens, int64_t replies, JobPhase& phase) {
  // Past this batch, reading the weights is no longer what the time goes to.
  constexpr int64_t kLargestBatch = 128, kPromptTokens = 256;
  // These cannot be measured ahead, so the docs state them.
  constexpr double kMemoryRatePerThread = 9e9, kMostMemoryRate = 80e9, kDecodeEfficiency = 0.8;
  if (tokens == 0) return {};
  const ModelFiles& writer = job.writer->files();
  const ModelConfig& config = writer.config();
  TextModel model{.total_tokens = tokens, .max_reply_tokens = std::clamp<int64_t>(tokens / replies, 128, 512)};

  const MemoryModel memory(writer);
  // Keys and values take 16 bits here, and any state that does not grow stays float.
  const int64_t reply =
      (memory.state(kPromptTokens + model.max_reply_tokens) + memory.state(1)) / 2 + kFloatBytes * config.vocab;
  // The source's headers stay open meanwhile, and its tokenizer is read.
  const int64_t fixed = MemoryModel(job.files()).program + memory.program + memory.opening + writer.bytes() +
                        memory.scratch(kWriterPromptRows, job.threads());
  model.batch = static_cast<int>(std::clamp<int64_t>(
      (job.memory_limit - fixed) / reply, 1, std::min(kLargestBatch, ceil_div(tokens, model.max_reply_tokens))));
  phase.footprint.least_memory = std::max(phase.footprint.least_memory, fixed + reply);
  phase.footprint.memory = std::max(phase.footprint.memory, fixed + model.batch * reply);

  double read = 0;
  for (const TensorInfo& tensor : writer.tensors()) {
    if (tensor.tensor_class == TensorClass::kEmbeddings && !config.tied_embeddings) continue;
    read += real(writer.bytes(tensor)) * share_reached(tensor, model.batch);
  }
  // The last replies end one by one, and share their steps with few others.
  const double steps = real(tokens) / model.batch + real(std::min(model.max_reply_tokens, tokens));
  phase.work.waiting += steps * read / std::min(job.threads() * kMemoryRatePerThread, kMostMemoryRate);
  // Sampling has one thread.
  phase.work.products += job.threads() * real(tokens) * kLogitCost * config.vocab;
  (writer.is_affine() ? phase.work.decoding : phase.work.products) +=
      real(tokens) * (real(config.body_multiply_adds()) + real(config.vocab) * config.hidden) / kDecodeEfficiency;
  return model;
}

std::vector<Sequence> write_or_recall(Job& job, TextModel model, std::span<const std::string_view> prompts) {
  if (model.total_tokens == 0) return {};
  model.folder = job.writer->folder();
  model.reader = job.files().folder();
  const Json key = job.key(changes::kText, {prompts.front(), model.total_tokens, job.writer_key});
  const std::vector<Sequence> text = job.remember("text", key, false, [&](const StepFolder& saved) {
    return Json(write_text(model, prompts, saved, job.backend));
  });
  for (const Sequence& reply : text) check_token_range(reply, job.files().config(), job.source->published_name());
  return text;
}

}  // namespace

JobPhase writing_phase(Job& job, int64_t calibration_tokens, int64_t held_out_tokens,
                       std::function<void(const Sequence&)> take_held_out) {
  constexpr int64_t kSavedBytesPerToken = 24;
  const int64_t tokens = calibration_tokens + held_out_tokens;
  JobPhase phase{.name = "write",
                 .detail = format_count(tokens) + " tokens by --writer",
                 .footprint = {.disk = kSavedBytesPerToken * tokens},
                 .kept_disk = kSavedBytesPerToken * tokens,
                 .activity = "writing text",
                 .way_out = "give a smaller --writer, or none"};
  const TextModel to_fit = plan_writing(job, calibration_tokens, 128, phase);
  const TextModel to_score = plan_writing(job, held_out_tokens, std::ssize(evaluation_prompts()), phase);
  phase.run = [&job, to_fit, to_score, take_held_out = std::move(take_held_out)] {
    const std::optional<HubSnapshot> hub = job.writer->hub_origin();
    job.text_model = job.writer->published_name() + (hub ? " at " + hub->commit : "");
    if (to_fit.total_tokens > 0) job.text = write_or_recall(job, to_fit, calibration_prompts());
    Sequence held_out;
    for (const Sequence& reply : write_or_recall(job, to_score, evaluation_prompts()))
      held_out.insert(held_out.end(), reply.begin(), reply.end());
    if (!held_out.empty()) take_held_out(held_out);
  };
  return phase;
}

}  // namespace bitsmith

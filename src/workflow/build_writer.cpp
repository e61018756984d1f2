#include "workflow/build_writer.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "base/code_hash.h"
#include "base/error.h"
#include "base/sha256.h"
#include "base/system.h"
#include "base/units.h"
#include "checkpoint/stream.h"
#include "model/memory_model.h"

namespace bitsmith {

namespace {

// Many short replies fill a large batch, and a kill loses only those under way.
OwnTextOptions writer_options(int64_t tokens, int64_t replies) {
  constexpr int64_t kShortest = 128, kLongest = 512;
  return {.total_tokens = tokens, .max_reply_tokens = std::clamp(tokens / replies, kShortest, kLongest)};
}

Blueprint quick_blueprint(const ModelFiles& source) {
  Recipe recipe = uniform_recipe(4, 64);
  recipe.force_method(Method::kRtn);
  return make_blueprint(recipe, source);
}

void write_quick_build(const ModelFiles& source, const fs::path& path, Backend& backend) {
  const Blueprint blueprint = quick_blueprint(source);
  OutputFolder folder(path, Inputs().add_model(source.folder()), true);
  ModelWriter writer(source, blueprint, folder);
  if (writer.is_finished()) return;
  write_all_tensors(writer, backend);
  writer.finish(Json::object());
}

}  // namespace

BuildWriter::BuildWriter(const Source& source, const std::optional<std::string>& writer, int64_t calibration_tokens,
                         int64_t held_out_tokens, int64_t max_memory, Backend& backend)
    : source_(source),
      calibration_(writer_options(calibration_tokens, 128)),
      held_out_(writer_options(held_out_tokens, std::ssize(evaluation_prompts()))),
      max_memory_(max_memory),
      backend_(backend) {
  if (writer) other_.emplace(*writer, "main", std::nullopt);
}

int64_t BuildWriter::weight_bytes() const { return other_ ? shapes().bytes() : quick_blueprint(shapes()).bytes(); }

WritingBudget BuildWriter::budget(const OwnTextOptions& options) const {
  // Other programs need some of the machine.
  const int64_t limit = max_memory_ > 0 ? max_memory_ : total_memory_bytes() / 10 * 9;
  // The source's headers stay open meanwhile.
  const int64_t beside = MemoryModel(source_.files()).program;
  return budget_writer(shapes(), weight_bytes() + beside, options.max_reply_tokens, options.total_tokens, limit,
                       backend_.pool().size());
}

PhaseCost BuildWriter::cost(PhaseCosts& costs) const {
  PhaseCost whole{"write"};
  for (const OwnTextOptions& options : {calibration_, held_out_}) {
    if (options.total_tokens == 0) continue;
    const WritingBudget fitted = budget(options);
    const bool int8 = !other_ || shapes().is_affine();
    const PhaseCost part = costs.writing(shapes(), {options.total_tokens, options.max_reply_tokens, fitted.replies,
                                                    weight_bytes(), int8 ? Activations::kInt8 : Activations::kFloat});
    whole.seconds += part.seconds;
    whole.disk_bytes += part.disk_bytes;
    whole.memory_bytes = std::max(whole.memory_bytes, fitted.memory_bytes);
  }
  const char* files = held_out_.total_tokens == 0      ? "--calibration"
                      : calibration_.total_tokens == 0 ? "--text"
                                                       : "--calibration and --text";
  const std::string work = other_ ? "writing text with --writer" : "writing text with a 4-bit build";
  const std::string ways_out = fmt::format("give text files with {}, or a smaller model as --writer", files);
  require_memory(whole.memory_bytes, max_memory_, work, ways_out);
  if (max_memory_ == 0 && whole.memory_bytes > total_memory_bytes()) {
    fail(ErrorKind::kUsage, "{} needs {} of memory, and this machine has {}; {}", work, format_size(whole.memory_bytes),
         format_size(total_memory_bytes()), ways_out);
  }
  whole.detail = fmt::format("{} tokens by {}", format_count(calibration_.total_tokens + held_out_.total_tokens),
                             other_ ? "--writer" : "a 4-bit build");
  if (other_) return whole;
  const PhaseCost building = costs.quantizing(quick_blueprint(shapes()));
  whole.seconds += building.seconds;
  whole.memory_bytes = std::max(whole.memory_bytes, building.memory_bytes);
  whole.disk_bytes += costs.folder_bytes(weight_bytes());
  return whole;
}

std::string BuildWriter::description() const {
  if (!other_) return "a plain 4-bit build of the model";
  const std::optional<HubSnapshot> hub = other_->hub_origin();
  return other_->published_name() + (hub ? " at " + hub->commit : "");
}

void BuildWriter::download(Inputs& inputs) {
  if (other_) other_->download(inputs);
}

BuildWriter::Text BuildWriter::write(const fs::path& folder, const fs::path& cache_folder) {
  const std::string identity = (other_ ? "" : "4 bits of ") + model_identity(shapes().folder());
  // A whole build from an earlier run is used again.
  const fs::path quick = folder / Sha256().add(code_hash()).add(identity).finish().substr(0, 16);
  const auto model_folder = [&] {
    if (!other_ && !fs::exists(quick / kConfigName)) write_quick_build(source_.files(), quick, backend_);
    return other_ ? shapes().folder() : quick;
  };
  const auto answer = [&](std::span<const std::string_view> prompts, const OwnTextOptions& options) {
    if (options.total_tokens == 0) return std::vector<Sequence>();
    const TextWriter writer{identity, model_folder, budget(options).replies,
                            other_ ? source_.files().folder() : fs::path()};
    std::vector<Sequence> text = cached_own_text(writer, backend_, prompts, options, cache_folder);
    for (const Sequence& reply : text) check_token_range(reply, source_.files().config(), source_.published_name());
    return text;
  };
  Text text{answer(calibration_prompts(), calibration_), answer(evaluation_prompts(), held_out_)};
  fs::remove(quick / kConfigName);
  fs::remove_all(folder);
  return text;
}

}  // namespace bitsmith

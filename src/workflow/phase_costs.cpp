#include "workflow/phase_costs.h"

#include <sys/stat.h>

#include <algorithm>
#include <cmath>

#include "base/log.h"
#include "base/system.h"
#include "base/units.h"
#include "checkpoint/model_names.h"
#include "checkpoint/mtp_folder.h"
#include "checkpoint/stream.h"
#include "corpus/writing_budget.h"
#include "hub/settings.h"
#include "model/memory_model.h"
#include "model/peak_activation.h"
#include "plan/probe_budget.h"
#include "workflow/calibrated_build.h"

namespace bitsmith {

namespace {

// These cannot be measured ahead, so the docs state them.
constexpr double kDownloadRate = 50e6, kDiskRate = 1e9, kMemoryRatePerThread = 9e9, kMostMemoryRate = 80e9;
// Products of the real shapes, and the work between them, reach about these shares of the measured rates.
constexpr double kProductEfficiency = 0.7, kPassEfficiency = 0.7, kDecodeEfficiency = 0.8;
// Of the work in measuring, and in calibration's passes, this share goes at the rate of bf16 products.
constexpr double kBf16Share = 0.6;
// Other steps, in the multiply-adds that take as long.
constexpr double kLogitCost = 60, kStoreCost = 100;
// GPTQ's search for a weight, in plain searches; and a Hessian's estimate and factor, in multiply-adds for each input³.
constexpr double kCoupledSearchCost = 6, kFactorCost = 0.6;

double real(int64_t count) { return static_cast<double>(count); }

struct ModelWork {
  double body = 0, head = 0;  // multiply-adds for a token
  double parameters = 0;
};

ModelWork work_of(const ModelFiles& model) {
  ModelWork work{.head = real(model.config().vocab) * model.config().hidden};
  work.body = real(model.config().body_multiply_adds());
  for (const TensorInfo& tensor : model.tensors()) work.parameters += real(tensor.parameters());
  return work;
}

// The share of a tensor's matrices that at least one of the tokens passes.
double share_reached(const TensorInfo& tensor, int64_t tokens) {
  return 1 - std::pow(1 - real(tensor.active) / real(tensor.count), tokens);
}

// The share of the weights that a step of `batch` tokens reads.
double share_read(const ModelFiles& model, int batch) {
  double read = 0;
  for (const TensorInfo& tensor : model.tensors()) {
    if (tensor.tensor_class == TensorClass::kEmbeddings && !model.config().tied_embeddings) continue;
    read += real(tensor.parameters()) * share_reached(tensor, batch);
  }
  return read / work_of(model).parameters;
}

// One model's float pass over the tokens, a chunk at a time, and its logits for those that are scored.
double scoring_work(const ModelFiles& model, double tokens, double scored) {
  const ModelWork work = work_of(model);
  const double chunks = std::ceil(tokens / real(SweepOptions().chunk_rows));
  return (tokens * work.body + scored * (work.head + kLogitCost * model.config().vocab)) / kProductEfficiency +
         chunks * kWeightReadCost * work.parameters;
}

std::string count_of_tokens(int64_t tokens) { return format_count(tokens) + " tokens"; }

fs::path nearest_existing(fs::path path) {
  std::error_code unreachable;
  for (path = resolve_path(path); !fs::exists(path, unreachable);) path = path.parent_path();
  return path;
}

}  // namespace

int64_t PhaseCosts::start(int64_t other_bytes) {
  needs_ = {.download_bytes = source_.download_bytes() + other_bytes};
  kept_bytes_ = 0;
  const MemoryModel model(files());
  if (needs_.download_bytes > 0) {
    add({"download", real(needs_.download_bytes) / kDownloadRate, model.opening, 0,
         fmt::format("{} at {}/s", format_size(needs_.download_bytes), format_size(std::llround(kDownloadRate)))});
  }
  if (!source_.adapter()) return model.opening;
  const MergeOutline& size = source_.merge_outline();
  const int64_t memory = 2 * estimate_stream_memory(files(), threads_) +
                         static_cast<int64_t>(fs::file_size(source_.adapter()->weights_path()));
  require_memory(memory, max_memory_, "merging the adapter");
  const int64_t disk = folder_bytes(size.bytes);
  return add({"merge", rates_.seconds(Unit::kProduct, size.multiply_adds + 3 * kStoreCost * real(size.parameters)),
              memory, disk, format_count(size.parameters) + " weights"},
             disk);
}

int64_t PhaseCosts::add(PhaseCost phase, int64_t kept_bytes) {
  phase.disk_bytes += kept_bytes_;
  kept_bytes_ += kept_bytes;
  return needs_.phases.emplace_back(std::move(phase)).memory_bytes;
}

PhaseCost PhaseCosts::getting_text(const CalibrationRequest& request) {
  constexpr double kTextBytesPerSecond = 20e6;
  const int64_t tokens = request.tokens > 0 ? request.tokens : default_calibration_tokens(files().config());
  const int64_t memory = estimate_text_memory(files(), request);
  if (request.files.empty()) {
    const int64_t reply = sequence_limit(files().config(), tokens);
    PhaseCost phase =
        writing(files(), {tokens, reply, budget_writing(files(), reply, max_memory_).replies, files().bytes()});
    phase.memory_bytes = memory;
    return phase;
  }
  double bytes = 0;
  for (const fs::path& file : request.files)
    bytes += fs::is_regular_file(file) ? static_cast<double>(fs::file_size(file)) : 0;
  return {"read", bytes / kTextBytesPerSecond, memory, 0, count_of_tokens(tokens)};
}

PhaseCost PhaseCosts::writing(const ModelFiles& model, const WritingLoad& load) {
  constexpr int64_t kSavedBytesPerToken = 24;
  const ModelWork work = work_of(model);
  const double tokens = real(load.tokens), products = tokens * (work.body + work.head);
  // The last replies end one by one, and share their steps with few others.
  const double steps = tokens / load.batch + real(std::min(load.reply_tokens, load.tokens));
  const double rate =
      load.weight_bytes > total_memory_bytes() ? kDiskRate : std::min(threads_ * kMemoryRatePerThread, kMostMemoryRate);
  const double reading = steps * share_read(model, load.batch) * real(load.weight_bytes) / rate;
  const double computing = load.activations == Activations::kInt8
                               ? rates_.seconds(Unit::kDecode, products / kDecodeEfficiency)
                               : rates_.seconds(Unit::kProduct, products / kDecodeEfficiency);
  // Sampling has one thread.
  const double sampling = threads_ * rates_.seconds(Unit::kProduct, tokens * kLogitCost * model.config().vocab);
  return {"write", reading + computing + sampling, 0, kSavedBytesPerToken * load.tokens,
          fmt::format("{}, {} at a time", count_of_tokens(load.tokens), load.batch)};
}

PhaseCost PhaseCosts::measuring(const PlanSettings& settings) {
  const int64_t memory = estimate_plan_memory(files(), settings, threads_);
  const MeasuringCost cost = estimate_measuring(files(), settings, threads_);
  return {"measure", mixed_seconds(cost.multiply_adds), memory, cost.disk_bytes,
          fmt::format("{} probes of {}", cost.probes, count_of_tokens(cost.tokens))};
}

void PhaseCosts::add_peak_search(DType type, PhaseCost& phase) {
  if (type != DType::kF16) return;
  const int64_t memory = peak_search_memory(files(), threads_);
  require_memory(memory, max_memory_, "looking for overflows of float16", "pass --dtype bfloat16");
  phase.memory_bytes = std::max(phase.memory_bytes, memory);
  phase.seconds += rates_.seconds(Unit::kProduct, 2 * kPeakSearchTokens * real(files().config().body_multiply_adds()));
}

PhaseCost PhaseCosts::quantizing(const Blueprint& blueprint) {
  constexpr double kClipRoundings = 12;
  const int64_t memory = estimate_stream_memory(files(), threads_);
  require_memory(memory, max_memory_, "quantizing", threads_ > 1 ? "use fewer --threads" : "");
  double rounded = 0, searched = 0;
  for (const TensorChoice& choice : blueprint.tensors) {
    const double weights = choice.spec ? real(choice.tensor.parameters()) : 0;
    if (choice.method == Method::kRtn || choice.method == Method::kClip) {
      rounded += weights * (choice.method == Method::kClip ? kClipRoundings : 1);
    } else {
      searched += weights;
    }
  }
  return {"quantize",
          rates_.seconds(Unit::kRound, rounded) + rates_.seconds(Unit::kSearch, searched) +
              rates_.seconds(Unit::kProduct, kStoreCost * real(blueprint.parameters())),
          memory};
}

int64_t PhaseCosts::add_mtp_heads(DType type, int64_t copies) {
  const Blueprint head = mtp_blueprint(files(), type);
  const PhaseCost each = quantizing(head);
  const int64_t disk = copies * folder_bytes(head.bytes());
  return add({"mtp", real(copies) * each.seconds, each.memory_bytes, disk, format_size(head.bytes())}, disk);
}

int64_t PhaseCosts::calibrated_at_once(const Blueprint& blueprint, int64_t tokens) const {
  return estimate_calibration(files(), calibration_settings(blueprint, max_memory_), tokens, threads_).models_at_once();
}

PhaseCost PhaseCosts::calibrating(const Blueprint& blueprint, int64_t tokens, int64_t models) {
  const CalibrationSettings settings = calibration_settings(blueprint, max_memory_);
  const CalibrationEstimate estimate = estimate_calibration(files(), settings, tokens, threads_);
  const double passes = estimate.multiply_adds - estimate_calibration(files(), settings, 1, threads_).multiply_adds;
  const double all_passes = real(models) * passes - real(models - 1) * estimate.teacher_multiply_adds;
  const int64_t memory = estimate.memory_bytes + (models - 1) * estimate.further_memory_bytes;
  return {"calibrate", real(models) * fitting_seconds(blueprint, tokens) + mixed_seconds(all_passes / kPassEfficiency),
          std::max(memory, quantizing(blueprint).memory_bytes), models * estimate.disk_bytes, count_of_tokens(tokens)};
}

// Fitting a matrix takes as long for one token as for many. One that no token reaches gets the plain search.
double PhaseCosts::fitting_seconds(const Blueprint& blueprint, int64_t tokens) {
  double searches = 0, feedback = 0, factors = 0;
  for (const TensorChoice& choice : blueprint.tensors) {
    if (!choice.spec) continue;
    const TensorInfo& tensor = choice.tensor;
    const bool only_looked_up = tensor.tensor_class == TensorClass::kEmbeddings && !files().config().tied_embeddings;
    const double fitted = only_looked_up ? 0 : share_reached(tensor, tokens), cols = real(tensor.cols);
    searches += real(tensor.parameters()) * (1 + fitted * (kCoupledSearchCost - 1));
    feedback += real(tensor.parameters()) * fitted * cols / 2;
    factors += real(tensor.count) * fitted * kFactorCost * cols * cols * cols;
  }
  return rates_.seconds(Unit::kSearch, searches) + mixed_seconds(feedback) + rates_.seconds(Unit::kProduct, factors);
}

// Where products may be in bf16, the steps between them and the small ones still go at the pace of floats.
double PhaseCosts::mixed_seconds(double multiply_adds) {
  return rates_.seconds(Unit::kBf16Product, kBf16Share * multiply_adds) +
         rates_.seconds(Unit::kProduct, (1 - kBf16Share) * multiply_adds);
}

PhaseCost PhaseCosts::evaluating(const EvalLoad& load, int plain_builds) {
  const EvalBudget budget = budget_evaluation(files(), load, max_memory_, threads_);
  const double rounded = plain_builds * work_of(files()).parameters;
  const double work = real(load.models + 1) * scoring_work(files(), real(load.tokens), real(load.scored_tokens));
  return {"evaluate",
          rates_.seconds(Unit::kProduct, work + kStoreCost * rounded) + rates_.seconds(Unit::kRound, rounded),
          budget.memory_bytes, budget.disk_bytes,
          fmt::format("the teacher and {} more on {}", load.models, count_of_tokens(load.tokens))};
}

int64_t PhaseCosts::folder_bytes(int64_t tensor_bytes) const {
  // Headers, the index, the config, the recipe and what a rerun needs all name each tensor.
  constexpr int64_t kSmallFiles = 250'000, kPerTensor = 2000;
  int64_t bytes = tensor_bytes + kSmallFiles + kPerTensor * std::ssize(files().tensors());
  for (const std::string& name : names_made_from(files().folder(), true)) {
    std::error_code absent;
    if (const auto size = fs::file_size(files().folder() / name, absent); !absent) bytes += static_cast<int64_t>(size);
  }
  return bytes;
}

void note_needs_if_long(const Needs& needs) {
  constexpr double kLongSeconds = 10;
  // Reading is left out, as a file that is not text is refused at its first bytes.
  double seconds = 0;
  for (const PhaseCost& phase : needs.phases) seconds += phase.name == "read" ? 0 : phase.seconds;
  if (needs.download_bytes > 0 || seconds >= kLongSeconds) note_needs(needs);
}

void warn_if_machine_is_too_small(const Needs& needs, const fs::path& output) {
  if (needs.memory_bytes() > total_memory_bytes()) {
    warn("this machine has only {} of memory; --max-memory makes the run keep within a size, or says what it needs",
         format_size(total_memory_bytes()));
  }
  if (output.empty()) return;
  std::error_code unknown;
  const fs::space_info space = fs::space(nearest_existing(output), unknown);
  const auto left = static_cast<int64_t>(space.available);
  if (unknown || space.capacity == 0 || left >= disk_needed_at(needs, output)) return;
  warn("the disk of {} has only {} of space left; free some, or give -o another disk", output.string(),
       format_size(left));
}

int64_t disk_needed_at(const Needs& needs, const fs::path& output) {
  struct stat ours{}, hubs{};
  const bool shared = needs.download_bytes > 0 && stat(nearest_existing(output).c_str(), &ours) == 0 &&
                      stat(nearest_existing(read_hub_settings().cache).c_str(), &hubs) == 0 &&
                      ours.st_dev == hubs.st_dev;
  return needs.disk_bytes() + (shared ? needs.download_bytes : 0);
}

}  // namespace bitsmith

#include "workflow/build_job.h"

#include <fmt/ranges.h>
#include <unistd.h>

#include <algorithm>
#include <deque>
#include <map>
#include <nlohmann/json.hpp>

#include "base/code_hash.h"
#include "base/error.h"
#include "base/log.h"
#include "base/sha256.h"
#include "base/system.h"
#include "base/units.h"
#include "checkpoint/mtp_folder.h"
#include "checkpoint/side_files.h"
#include "checkpoint/vision.h"
#include "model/memory_model.h"
#include "plan/plan_report.h"
#include "store/result_cache.h"
#include "workflow/advance_notes.h"
#include "workflow/build_card.h"
#include "workflow/build_settings.h"
#include "workflow/build_writer.h"
#include "workflow/model_order.h"
#include "workflow/plain_build.h"
#include "workflow/provenance.h"
#include "workflow/scored_models.h"
#include "workflow/staging.h"
#include "workflow/stored_type.h"

namespace bitsmith {

namespace {

Inputs build_inputs(const BuildJob& job) {
  Inputs inputs = quantize_inputs(job.model);
  inputs.add_files(job.text).add_model(job.writer.value_or(""));
  for (const std::string& model : job.compare) add_scored_model(inputs, model);
  return inputs;
}

// The outputs are locked before anything is fetched. A dry run only checks them.
std::deque<Staging> open_outputs(std::span<const Rung> rungs, const Inputs& inputs) {
  std::deque<Staging> outputs;
  for (const Rung& rung : rungs) {
    const QuantizeJob& job = rung.job;
    if (!job.dry_run) {
      outputs.emplace_back(job.output, inputs, job.overwrite);
    } else if (!job.output.empty()) {
      check_output(job.output, inputs, job.overwrite);
    }
  }
  return outputs;
}

std::deque<MtpFolder> open_mtp_folders(std::span<const Rung> rungs, const Inputs& inputs) {
  std::deque<MtpFolder> folders;
  for (const Rung& rung : rungs) {
    const QuantizeJob& job = rung.job;
    if (!job.keep_mtp || job.output.empty()) continue;
    if (job.dry_run) {
      MtpFolder::check(job.output, inputs, job.overwrite);
    } else {
      folders.emplace_back(job.output, inputs, job.overwrite);
    }
  }
  return folders;
}

// A dry run should be quick, and files this large surely hold all the tokens that are wanted.
bool is_quick_to_read(std::span<const std::string> files) {
  uintmax_t bytes = 0;
  for (const std::string& file : files) bytes += fs::is_regular_file(file) ? fs::file_size(file) : 0;
  return bytes < 100'000'000;
}

// The sizes share their measurements, and a rerun its text, through the cache. So there has to be one.
fs::path usable_cache_folder(const fs::path& work) {
  const fs::path usual = default_cache_folder();
  std::error_code ignored;
  fs::create_directories(usual, ignored);
  return fs::is_directory(usual, ignored) && access(usual.c_str(), W_OK) == 0 ? usual : work / "cache";
}

class BuildRun {
 public:
  BuildRun(const BuildJob& job, Backend& backend)
      : job_(job),
        backend_(backend),
        max_memory_(job.model.max_memory.value_or(0)),
        rungs_(make_rungs(job)),
        inputs_(build_inputs(job)),
        outputs_(open_outputs(rungs_, inputs_)),
        mtp_folders_(open_mtp_folders(rungs_, inputs_)),
        source_(job.model.source, job.model.revision, job.model.adapter),
        compared_(job.compare),
        tokens_(job.model.calibration_tokens.value_or(default_calibration_tokens(files().config()))),
        proof_(proof_settings(job, tokens_)),
        writer_(source_, job.writer, job.model.calibration.empty() ? tokens_ : 0,
                job.text.empty() ? own_eval_tokens(proof_) : 0, max_memory_, backend),
        costs_(source_, max_memory_, backend) {}

  BuildResult run() {
    prepare();
    if (!job_.model.dry_run) refuse_small_machine();
    say_what_the_builds_hold();
    if (job_.model.dry_run) {
      warn_if_machine_is_too_small(result_.needs, rungs_.front().job.output);
      return result_;
    }
    note_needs(result_.needs);
    fetch();
    inputs_.watching([&] {
      settle_type();
      announce("mtp");
      for (MtpFolder& folder : mtp_folders_) folder.write(files(), stored_type(), backend_);
      write_text();
      const std::vector<Plan> plans = measure();
      for (size_t first = 0; first < rungs_.size(); first += at_once_) calibrate(first, plans);
      prove();
      for (size_t r = 0; r < rungs_.size(); ++r) {
        if (outputs_[r].is_delivered()) continue;
        write_proven_card(result_, result_.builds[r], record(r, plans[r]), outputs_[r].model(), files().folder());
      }
      return true;
    });
    // All or none, since a rerun would refuse an output that is there already.
    for (size_t r = 0; r < rungs_.size(); ++r) {
      if (!outputs_[r].is_delivered()) check_output(rungs_[r].job.output, inputs_, job_.model.overwrite);
    }
    for (Staging& output : outputs_) output.deliver();
    for (MtpFolder& folder : mtp_folders_) folder.deliver();
    return result_;
  }

 private:
  const ModelFiles& files() const { return source_.files(); }

  DType stored_type() const { return usual_type(files(), rungs_.front().settings.type); }

  bool keeps_vision() const { return rungs_.front().job.keep_vision; }

  // All that can be checked and counted from headers.
  void prepare() {
    for (Rung& rung : rungs_) {
      rung.job.keep_vision = rung.job.keep_vision || (!rung.job.text_only && has_vision_tower(files()));
      const int64_t budget = rung.settings.fit_to(files(), rung.job);
      result_.builds.push_back({rung.target, rung.job.output, rung.job.repo, budget});
      FileSet names = ordered_model_names(files().folder(), rung.job.keep_vision);
      names.insert(kCardChartName);
      if (!rung.job.output.empty()) check_output_names(rung.job.output, inputs_, names);
    }
    // Hashed as they are read, since a file may be replaced in the hours before the card is written.
    const std::vector<std::string>& calibration = job_.model.calibration;
    if (!job_.model.dry_run && !calibration.empty())
      text_files_[kCalibrationFilesKey] = text_files_json(calibration, calibration);
    if (!job_.model.dry_run && !job_.text.empty())
      text_files_["text_files"] = text_files_json(job_.text, all_text_files(job_));
    {
      TextReader reader(files().folder(), files().config().vocab);
      begin_token_ = reader.begin_token();
      largest_compared_ = compared_.check(job_.model.source, files(), reader.tokenizer());
      held_out_ = read_eval_files(reader, proof_);
    }
    estimate();
    const QuantizeSettings& first = rungs_.front().settings;

    if (first.calibration.files.empty() || (job_.model.dry_run && !is_quick_to_read(job_.model.calibration))) return;
    text_ = calibration_text(files(), first.calibration, backend_);
    if (std::exchange(tokens_, token_count(text_)) != tokens_) estimate();
  }

  void say_what_the_builds_hold() {
    const QuantizeSettings& first = rungs_.front().settings;
    result_.vision_bytes = first.plan.value().target.other_bytes;
    result_.notes = parts_left_out(files(), keeps_vision(), job_.model.keep_mtp);
    if (keeps_vision()) {
      result_.notes.push_back(fmt::format("the vision tower is kept, and takes {} of the size; --text-only drops it",
                                          format_size(result_.vision_bytes)));
    }
    // A dry run prints them with its result.
    if (!job_.model.dry_run) print_notes(result_.notes);
    warn_before_writing(source_, make_blueprint(first.recipe, files(), first.type), keeps_vision());
  }

  // The widths of mlx-lm's builds, each once, with the sizes that they are nearest to.
  std::map<int, std::vector<size_t>> plain_builds() const {
    std::map<int, std::vector<size_t>> plain;
    for (size_t r = 0; r < rungs_.size(); ++r) {
      const int64_t tower = rungs_[r].settings.plan.value().target.other_bytes;
      const std::vector<int> widths = plain_bits_near(files(), result_.builds[r].budget_bytes - tower);
      plain[widths.front()].push_back(r);
      plain.try_emplace(widths.back());
    }
    return plain;
  }

  EvalLoad proof_load() const {
    EvalLoad load = eval_load(held_out_, proof_);
    load.models = std::ssize(rungs_) + std::ssize(job_.compare);
    load.largest_bytes = largest_compared_;
    // Each plain build keeps its embedding and head, and the widest has the largest layer.
    std::vector<int64_t> layers(files().config().layer_count());
    for (const auto& [bits, beside] : plain_builds()) {
      ++load.models;
      std::ranges::fill(layers, 0);
      for (const TensorChoice& choice : make_blueprint(plain_recipe(bits), files()).tensors) {
        (choice.tensor.layer == kOutsideLayers ? load.held_bytes : layers[choice.tensor.layer]) += choice.bytes();
      }
    }
    load.held_bytes += std::ranges::max(layers);
    return load;
  }

  void estimate() {
    // Half are measured on, and a prediction takes two.
    if (tokens_ < 4) {
      fail(ErrorKind::kUsage,
           "{} tokens are too few to measure on; give more with --calibration or --calibration-tokens", tokens_);
    }
    const QuantizeSettings& first = rungs_.front().settings;
    const auto fetching = [&] { return costs_.start(compared_.download_bytes() + writer_.download_bytes()); };
    const auto drafting = [&] {
      return job_.model.keep_mtp ? costs_.add_mtp_heads(stored_type(), std::ssize(rungs_)) : 0;
    };
    const auto reading = [&] {
      return first.calibration.files.empty() ? 0 : estimate_text_memory(files(), first.calibration);
    };
    const auto writing = [&] {
      constexpr int64_t kCachedBytesPerToken = 24;
      return writer_.is_needed()
                 ? costs_.add(writer_.cost(costs_), kCachedBytesPerToken * (tokens_ + proof_.max_tokens.value()))
                 : 0;
    };
    const auto measuring = [&] {
      PhaseCost phase = costs_.measuring(plan_settings(0));
      costs_.add_peak_search(stored_type(), phase);
      return costs_.add(phase, costs_.folder_bytes(0));
    };
    const auto calibrating = [&] {
      // The bits are not known yet, and a plan may give one layer the most of them.
      const Blueprint widest = widest_blueprint(files(), plan_settings(0));
      at_once_ = costs_.calibrated_at_once(widest, tokens_);
      int64_t memory = 0;
      for (size_t r = 0; r < rungs_.size(); r += at_once_) {
        const auto builds = std::span(result_.builds).subspan(r, std::min(at_once_, rungs_.size() - r));
        PhaseCost phase = costs_.calibrating(widest, tokens_, std::ssize(builds));
        int64_t folders = 0;
        std::vector<std::string> sizes;
        for (const BuiltModel& build : builds) {
          folders += costs_.folder_bytes(build.budget_bytes);
          sizes.push_back(format_size(build.budget_bytes));
        }
        phase.disk_bytes += folders;
        phase.detail = fmt::format("{} on {}", fmt::join(sizes, ", "), phase.detail);
        memory = std::max(memory, costs_.add(phase, folders));
      }
      return memory;
    };
    const auto evaluating = [&] {
      return costs_.add(costs_.evaluating(proof_load(), static_cast<int>(plain_builds().size())));
    };
    const int64_t peak = peak_of_phases({fetching, drafting, reading, writing, measuring, calibrating, evaluating});
    result_.needs = costs_.needs();
    // Files are read before the first phase.
    if (peak > result_.needs.memory_bytes()) result_.needs.phases.front().memory_bytes = peak;
  }

  // The text is at hand by then, so the plan needs no memory to write any.
  PlanSettings plan_settings(size_t rung) const {
    PlanSettings settings = rungs_[rung].settings.plan.value();
    settings.calibration.given = true;
    settings.calibration.tokens = tokens_;
    settings.cache_folder = cache_folder_;
    return settings;
  }

  void refuse_small_machine() {
    if (result_.needs.memory_bytes() > total_memory_bytes()) {
      fail(ErrorKind::kUsage, "the build needs {} of memory, and this machine has {}; pass --max-memory {}MB",
           format_size(result_.needs.memory_bytes()), format_size(total_memory_bytes()),
           total_memory_bytes() / 4 * 3 / 1'000'000);
    }
    // The first work folder counts what it holds already. The others' models are counted here.
    int64_t bytes = disk_needed_at(result_.needs, outputs_.front().output().path());
    for (size_t r = 1; r < outputs_.size(); ++r)
      bytes -= fs::exists(outputs_[r].model()) ? result_.builds[r].budget_bytes : 0;
    outputs_.front().output().require_space(bytes);
  }

  void announce(std::string_view name) {
    const std::vector<PhaseCost>& phases = result_.needs.phases;
    if (next_phase_ == phases.size() || phases[next_phase_].name != name) return;
    const PhaseCost& phase = phases[next_phase_++];
    note("[{}/{}] {} ({}): about {}", next_phase_, phases.size(), name, phase.detail, format_duration(phase.seconds));
    return_freed_memory();
  }

  void fetch() {
    announce("download");
    source_.download(inputs_);
    compared_.download();
    writer_.download(inputs_);
    for (size_t r = 0; r < rungs_.size(); ++r) {
      const Json job = {code_hash(), source_.identity(), build_command(job_, rungs_[r], source_), job_.compare,
                        text_files_};
      outputs_[r].start(Sha256().add(dump_json(job)).finish());
    }
    const fs::path work = outputs_.front().folder();
    cache_folder_ = usable_cache_folder(work);
    announce("merge");
    source_.merge(work / "merged", backend_);
    // The weights can show what the headers did not, such as a head that is tied only in name.
    for (size_t r = 0; r < rungs_.size(); ++r) result_.builds[r].budget_bytes = check_plan(files(), plan_settings(r));
  }

  void settle_type() {
    rungs_.front().settings.settle_type(files(), backend_);
    for (Rung& rung : rungs_) rung.settings.type = rung.settings.plan.value().type = rungs_.front().settings.type;
  }

  void write_text() {
    if (!writer_.is_needed()) return;
    announce("write");
    outputs_.front().keep();
    BuildWriter::Text written = writer_.write(outputs_.front().folder() / "writer", cache_folder_);
    if (text_.empty()) text_ = std::move(written.calibration);
    if (!held_out_.empty()) return;
    held_out_.add_replies(fmt::format("answers by {}", writer_.description()), written.held_out, proof_.context,
                          begin_token_);
  }

  std::vector<Plan> measure() {
    announce("measure");
    std::vector<Plan> plans;
    for (size_t r = 0; r < rungs_.size(); ++r) plans.push_back(make_plan(files(), plan_settings(r), backend_, text_));
    return plans;
  }

  Json record(size_t r, const Plan& plan) const {
    QuantizeJob without_text = rungs_[r].job;
    without_text.calibration.clear();
    Json json = provenance_record(without_text, source_, build_command(job_, rungs_[r], source_));
    json.update(text_files_);
    if (job_.model.calibration.empty()) json["calibration_writer"] = writer_.description();
    json["plan"] = plan_summary_json(plan);
    return json;
  }

  // The sizes from `first` on that go together.
  void calibrate(size_t first, std::span<const Plan> plans) {
    announce("calibrate");
    std::deque<Blueprint> blueprints;
    std::deque<Json> records;
    std::vector<ModelOrder> orders;
    std::vector<Staging*> outputs;
    for (size_t r = first; r < std::min(first + at_once_, rungs_.size()); ++r) {
      blueprints.push_back(make_blueprint(plans[r].recipe, files(), rungs_[r].settings.type));
      records.push_back(record(r, plans[r]));
      orders.push_back({plans[r].recipe, blueprints.back(), keeps_vision(), text_, max_memory_, records.back()});
      outputs.push_back(&outputs_[r]);
    }
    outputs_.front().keep();
    for (Report& report : write_staged_models(files(), orders, outputs, backend_))
      result_.builds[first++].report = std::move(report);
  }

  void prove() {
    announce("evaluate");
    std::vector<NamedModel> models;
    for (size_t r = 0; r < rungs_.size(); ++r) {
      models.push_back({result_.builds[r].path, outputs_[r].model()});
      result_.builds[r].scores = models.size();
    }
    for (const auto& [bits, beside] : plain_builds()) {
      models.push_back({.name = fmt::format("mlx-lm {}-bit", bits),
                        .made = std::make_shared<PlainBuild>(files(), bits, backend_),
                        .identity = fmt::format("plain {} {}", bits, model_identity(files().folder()))});
      for (const size_t r : beside) result_.builds[r].plain_scores = models.size();
    }
    for (const NamedModel& model : compared_.models()) {
      warn_of_calibration_text(model.name, model.path, job_.text);
      models.push_back(model);
    }
    result_.compared = job_.compare.size();
    proof_.cache_folder = cache_folder_;
    proof_.sweep = budget_evaluation(files(), proof_load(), max_memory_, backend_.pool().size()).sweep;
    proof_.sweep.spill_folder = outputs_.front().folder();
    result_.evaluation = evaluate(backend_, job_.model.source, files(), models, held_out_, proof_);
  }

  const BuildJob& job_;
  Backend& backend_;
  int64_t max_memory_;
  std::vector<Rung> rungs_;
  Inputs inputs_;
  std::deque<Staging> outputs_;  // none in a dry run. The first one's work folder holds what all share
  std::deque<MtpFolder> mtp_folders_;
  Source source_;
  ScoredModels compared_;
  int64_t tokens_;  // to calibrate on
  EvalSettings proof_;
  BuildWriter writer_;
  PhaseCosts costs_;
  int64_t largest_compared_ = 0;
  std::optional<Token> begin_token_;
  std::vector<Sequence> text_;
  EvalInput held_out_;
  Json text_files_ = Json::object();  // as in bitsmith.json
  fs::path cache_folder_;
  size_t at_once_ = 1;  // sizes that are calibrated together
  size_t next_phase_ = 0;
  BuildResult result_;
};

}  // namespace

BuildResult run_build(const BuildJob& job, Backend& backend) { return BuildRun(job, backend).run(); }

}  // namespace bitsmith

#pragma once

#include <deque>
#include <functional>

#include "calibrate/calibrate.h"
#include "checkpoint/work_folder.h"
#include "eval/eval_input.h"
#include "families/family.h"
#include "job/build_effort.h"
#include "job/machine_rates.h"
#include "job/options.h"
#include "job/scored_models.h"
#include "job/source.h"
#include "model/memory_model.h"
#include "plan/plan.h"
#include "report/report.h"
#include "store/rank_folder.h"

namespace bitsmith {

// A stretch of a job, as the table of its cost shows it.
struct JobPhase {
  std::string name = {};  // "calibrate". One without a name is not listed, and counts toward the next
  std::string detail = {};
  Work work = {};
  Footprint footprint = {};                 // its disk is its own files'
  int64_t kept_disk = 0;                    // the part of those that stays in use after it
  std::string activity = {}, way_out = {};  // for a refusal: "calibrating", and what to do but allow more memory
  std::function<void()> run = [] {};
  bool bulk = false;  // it passes text through the layers, so a device and other ranks take part
};

// One model that the job makes: a size of a ladder, or the only one.
struct Output {
  std::string target = {}, path = {}, repo = {};  // with {} filled in
  PlanTarget limits = {};
  int64_t budget_bytes = 0;

  std::optional<Plan> plan = {};
  Blueprint blueprint = {};
  std::string identity = {};  // all that decides its weights
  StepFolder weights{}, mtp_head{};
  Json calibration = {};  // as in bitsmith.json
  Report report = {};
};

// A model of the evaluation that gets a card, and its rivals there. Each is a place in the evaluation.
struct CardModel {
  size_t scores = 0;
  std::optional<size_t> nearest = {};   // mlx-lm's build of the nearest size
  std::optional<size_t> baseline = {};  // uniform rounding in at least its size
};

// What the steps of one command share. Each group of fields is filled by the step that is named above it.
struct Job {
  // Checks the options against each other, and locks the work folder.
  Job(Options& given, Backend& device);

  const ModelFiles& files() const { return source.value().files(); }
  Team& team() const { return backend.team(); }
  // Of the rank that has most, so that all cut up their work alike.
  int threads() const { return most_threads; }
  // Whether it has bulk phases. It is known after lay_out.
  bool runs_model() const { return calibrates || plans() || options.is(cmd::kEval); }
  bool plans() const { return options.target_size || options.target_bpw; }
  int64_t probe_tokens() const { return options.probe_tokens.number().value_or(effort.probe_tokens); }
  PlanSettings plan_settings(const Output& output) const { return {output.limits, recipe.method, type, overrides}; }
  // The disk that a model's folder takes, with tensors of this size.
  int64_t folder_bytes(int64_t tensor_bytes) const;

  // A key: the source, the device, the options that change `what`, and `more`.
  Json key(Changes what, const Json& more = {}) const;

  // A step's folder that on every rank holds what rank 0 has saved.
  StepFolder shared_step(const std::string& name, const Json& step_key);
  // A result from the step's folder, or else from the cache, or else computed in that folder. Both keep it.
  // All ranks get rank 0's, and with `together` all take part in computing it.
  Json remember(const std::string& step, const Json& step_key, bool together,
                FunctionRef<Json(const StepFolder&)> compute);
  fs::path cache_folder() const;
  // Of an input file: as it was when the job began, if it was hashed then.
  std::string sha256_of(const std::string& file) const;

  Options& options;
  Backend& backend;
  int64_t memory_limit;  // --max-memory, or its default
  // What the device and the transport take in bulk phases, and what that leaves on the rank that has least.
  int64_t reserved_memory = 0, bulk_memory_limit = 0;
  int most_threads;
  BuildEffort effort;
  Recipe recipe;  // with the method and the overrides. A plan takes its place
  std::vector<Rule> overrides;
  std::optional<DType> type;
  std::vector<Output> outputs;
  Inputs inputs;
  Json file_hashes;  // the SHA-256 of each input file, taken before it is read

  std::optional<RankFolder> rank_folder;
  std::optional<WorkFolder> work;  // a temporary one in a dry run
  std::vector<JobPhase> phases;
  Needs needs;
  int remembered = 0;  // results that were not computed again

  // fetch
  std::optional<Source> source, writer;
  std::optional<ScoredModels> scored;
  std::string source_key, writer_key;  // all that decides their weights
  // merge
  std::optional<std::string> stray_tensor;
  // lay_out
  bool calibrates = false;
  std::vector<std::string> notes;  // what is kept of the source, and what is not
  LoaderFindings findings;
  // get_text
  int64_t tokens = 0;  // of `text`, once that is there
  std::vector<Sequence> text;
  std::string text_model;  // who wrote text, for the card
  EvalSettings eval_settings;
  EvalInput held_out;
  int64_t held_out_to_write = 0;  // tokens
  // score
  std::optional<Evaluation> evaluation;  // of the outputs, plain roundings and `scored`, in this order
  size_t roundings = 0;
  std::vector<CardModel> cards;  // of each output, or in `eval` of each model that takes a card
  double calibrated_share = 0;   // of the scored text that calibration read too
};

}  // namespace bitsmith

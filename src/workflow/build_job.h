#pragma once

#include <optional>
#include <string>
#include <vector>

#include "eval/evaluation.h"
#include "workflow/quantize_job.h"

namespace bitsmith {

inline constexpr int kMaxBuildTargets = 16;

// What `bitsmith build` takes, flag for flag.
struct BuildJob {
  QuantizeJob model;  // the flags that `quantize` has too. In its output and repo, {} stands for each target
  std::vector<std::string> target_sizes, target_bits_per_weight;  // as they were typed
  std::optional<std::string> writer;
  std::vector<std::string> text, compare;
  std::optional<int64_t> max_tokens, context;
};

struct BuiltModel {
  std::string target, path;
  std::optional<std::string> repo;
  int64_t budget_bytes = 0;
  // The rest is not there in a dry run.
  Report report;
  size_t scores = 0, plain_scores = 0;  // places in the evaluation: its own, and mlx-lm's build of the nearest size
};

struct BuildResult {
  std::vector<BuiltModel> builds;  // in the order of the targets
  Needs needs;
  int64_t vision_bytes = 0;              // of each build's size
  std::vector<std::string> notes;        // said before the work: what is kept of the source, and what is not
  std::optional<Evaluation> evaluation;  // of the builds, mlx-lm's and the compared models; none in a dry run
  size_t compared = 0;                   // how many of its last models those are
};

// Prints the cost, gets the text, plans, calibrates, evaluates and writes the cards. No output appears before all of
// that is done. After a kill, the same job goes on from where it was.
BuildResult run_build(const BuildJob& job, Backend& backend);

Json build_json(const BuildResult& result);
// Tables for a terminal, and last the commands that upload the builds.
std::string build_text(const BuildResult& result);

}  // namespace bitsmith

#pragma once

#include "eval/eval_budget.h"
#include "plan/plan.h"
#include "report/needs.h"
#include "workflow/machine_rates.h"
#include "workflow/source.h"

namespace bitsmith {

// Text that a model will write.
struct WritingLoad {
  int64_t tokens = 0, reply_tokens = 0;
  int batch = 1;
  int64_t weight_bytes = 0;
  Activations activations = Activations::kFloat;
};

// The cost of each kind of phase on this machine, from headers. A phase's disk is its own files'; add() puts it on top
// of what the earlier ones leave. A phase that cannot keep within max_memory is an error, for peak_of_phases.
class PhaseCosts {
 public:
  // A max_memory of 0 is no limit.
  PhaseCosts(const Source& source, int64_t max_memory, Backend& backend)
      : source_(source), max_memory_(max_memory), threads_(backend.pool().size()), rates_(backend) {}

  // The download, with `other_bytes` for other models, and the merge of an adapter. It starts the list again.
  int64_t start(int64_t other_bytes = 0);
  // `kept_bytes` of its disk stay in use after it. Returns its memory.
  int64_t add(PhaseCost phase, int64_t kept_bytes = 0);
  const Needs& needs() const { return needs_; }

  // From the request's files, or else written by the source itself.
  PhaseCost getting_text(const CalibrationRequest& request);
  // `model` has the writer's shapes. The memory is left to the caller.
  PhaseCost writing(const ModelFiles& model, const WritingLoad& load);
  PhaseCost measuring(const PlanSettings& settings);
  // These two are without the model's own disk.
  PhaseCost quantizing(const Blueprint& blueprint);
  PhaseCost calibrating(const Blueprint& blueprint, int64_t tokens, int64_t models = 1);
  // How many such models fit in memory to be calibrated together.
  int64_t calibrated_at_once(const Blueprint& blueprint, int64_t tokens) const;
  // Adds the phase that writes this many copies of the MTP head.
  int64_t add_mtp_heads(DType type, int64_t copies);
  // Counts in `phase` the pass that comes before a float16 build.
  void add_peak_search(DType type, PhaseCost& phase);
  // `plain_builds` of the models are quantized as they run.
  PhaseCost evaluating(const EvalLoad& load, int plain_builds);
  // A model's folder, for tensors of this size.
  int64_t folder_bytes(int64_t tensor_bytes) const;

 private:
  const ModelFiles& files() const { return source_.files(); }
  double fitting_seconds(const Blueprint& blueprint, int64_t tokens);
  double mixed_seconds(double multiply_adds);

  const Source& source_;
  int64_t max_memory_;
  int threads_;
  MachineRates rates_;
  Needs needs_;
  int64_t kept_bytes_ = 0;
};

// Prints the table before a run that will take a while.
void note_needs_if_long(const Needs& needs);
// For a dry run; the real one is refused. `output` may be empty.
void warn_if_machine_is_too_small(const Needs& needs, const fs::path& output);
// The job's own disk, with the download if the hub's cache is on the same one as `output`.
int64_t disk_needed_at(const Needs& needs, const fs::path& output);

}  // namespace bitsmith

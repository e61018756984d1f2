#include "job/driver.h"

#include <utility>

#include "base/error.h"
#include "base/log.h"
#include "base/system.h"
#include "base/units.h"
#include "hub/settings.h"
#include "job/results.h"
#include "job/steps/steps.h"

namespace bitsmith {

namespace {

// Those after the source is open and laid out. They alone depend on the effort.
std::vector<Step> working_steps(Commands command) {
  switch (command) {
    case cmd::kBuild: return {get_text, measure, fit, score, publish};
    case cmd::kQuantize: return {get_text, measure, fit, publish};
    case cmd::kConvert: return {fit, publish};
    case cmd::kPlan: return {get_text, measure, publish};
    default: return {get_text, score, publish};
  }
}

void price(Job& job, MachineRates& rates) {
  const int64_t opening = MemoryModel(job.files()).opening;
  PhaseCost cost;
  int64_t kept_disk = 0;
  for (const JobPhase& phase : job.phases) {
    cost = {phase.name, cost.seconds + rates.seconds(phase.work),
            std::max({cost.memory_bytes, phase.footprint.memory, opening}), kept_disk + phase.footprint.disk,
            phase.detail};
    kept_disk += phase.kept_disk;
    if (!phase.name.empty()) job.needs.phases.push_back(std::exchange(cost, {}));
  }
}

// Lists the job's phases for each effort that was not chosen, and takes them back.
void price_other_efforts(Job& job, MachineRates& rates) {
  const BuildEffort chosen = job.effort;
  const size_t earlier_phases = job.phases.size();
  for (const BuildEffort& effort : kBuildEfforts) {
    if (effort.name == chosen.name) continue;
    job.effort = effort;
    double seconds = 0;
    for (const Step step : working_steps(job.options.command())) step(job);
    for (const JobPhase& phase : job.phases) seconds += rates.seconds(phase.work);
    job.needs.other_efforts.emplace_back(effort.name, seconds);
    job.phases.resize(earlier_phases);
    job.text.clear();
  }
  job.effort = chosen;
}

// The error is that of the phase that needs most, so that its figure is enough for the whole job.
void check_memory(const Job& job) {
  const JobPhase& worst =
      *std::ranges::max_element(job.phases, {}, [](const JobPhase& phase) { return phase.footprint.least_memory; });
  const int64_t least = worst.footprint.least_memory, machine = total_memory_bytes();
  if (job.options.max_memory) require_memory(least, job.memory_limit, worst.activity, worst.way_out);
  if (job.needs.memory_bytes() <= machine) return;
  // Mapped weights can be read again, so a user who allows more than there is may still get through.
  if (job.options.dry_run || (job.options.max_memory && least > machine)) {
    return warn("this machine has only {} of memory, and {} needs {}", format_size(machine), worst.activity,
                format_size(least));
  }
  if (least <= machine) {
    fail(ErrorKind::kUsage, "the job needs {} of memory, and this machine has {}; pass --max-memory {}MB",
         format_size(job.needs.memory_bytes()), format_size(machine), std::max(least, machine / 4 * 3) / 1'000'000 + 1);
  }
  fail(ErrorKind::kUsage,
       "{} needs {} of memory, and this machine has {}; {}{}allow more with --max-memory to try all the same",
       worst.activity, format_size(least), format_size(machine), worst.way_out, worst.way_out.empty() ? "" : ", or ");
}

void check_disk(const Job& job) {
  if (job.options.is(cmd::kEval) || job.outputs.front().path.empty()) return;
  const fs::path work = job.options.dry_run ? fs::path(job.outputs.front().path) : job.work->path();
  const bool with_download = job.needs.download_bytes > 0 && share_a_disk(work, read_hub_settings().cache);
  try {
    require_space(work, job.needs.disk_bytes() + (with_download ? job.needs.download_bytes : 0) -
                            (job.options.dry_run ? 0 : job.work->bytes()));
    for (const Output& output : job.outputs) {
      if (!share_a_disk(work, output.path)) require_space(output.path, output.budget_bytes);
    }
  } catch (const Error& error) {
    if (!job.options.dry_run) throw;
    warn("{}", error.what());
  }
}

bool takes_a_while(const Job& job) {
  constexpr double kLongSeconds = 10;
  return job.options.is(cmd::kBuild) || job.needs.download_bytes > 0 || job.needs.seconds() >= kLongSeconds;
}

// How long the phases really take, over their estimates.
class Pace {
 public:
  void add(double estimate, double seconds) {
    estimated_ += estimate;
    taken_ += seconds;
  }
  // A phase of a moment is mostly its start.
  double seconds_for(double estimate) const {
    return estimate * (std::min(taken_, estimated_) >= 1 ? taken_ / estimated_ : 1);
  }

 private:
  double estimated_ = 0, taken_ = 0;
};

void run_phase(Job& job, JobPhase& phase) {
  const size_t steps_before = job.work->step_count();
  try {
    std::exchange(phase.run, nullptr)();
  } catch (const std::runtime_error& error) {
    // A source that changed is the likely cause of whatever else went wrong.
    job.inputs.check_unchanged();
    const auto* ours = dynamic_cast<const Error*>(&error);
    if (ours != nullptr && ours->kind() == ErrorKind::kInput) job.work->discard_steps(steps_before);
    throw;
  }
  return_freed_memory();
}

void run_phases(Job& job, bool announce) {
  Pace pace;
  double left = job.needs.seconds();
  auto cost = job.needs.phases.begin();
  for (JobPhase& phase : job.phases) {
    if (phase.name.empty()) {
      run_phase(job, phase);
      continue;
    }
    if (announce) {
      note("[{}/{}] {}{}: about {}, and {} to the end", cost - job.needs.phases.begin() + 1, job.needs.phases.size(),
           phase.name, phase.detail.empty() ? "" : " (" + phase.detail + ")",
           format_duration(pace.seconds_for(cost->seconds)), format_duration(pace.seconds_for(left)));
    }
    const double start = monotonic_seconds();
    const int reused = job.remembered + job.work->resumed_steps();
    run_phase(job, phase);
    // Saved work and waiting say nothing of the processor.
    if (reused == job.remembered + job.work->resumed_steps() && phase.work.waiting < cost->seconds / 2) {
      pace.add(cost->seconds, monotonic_seconds() - start);
    }
    left = std::max(left - (cost++)->seconds, 0.0);
  }
}

}  // namespace

Json run_job(Options& options, Backend& backend) {
  Job job(options, backend);
  fetch(job);
  merge(job);
  if (!options.is(cmd::kEval)) lay_out(job);
  MachineRates rates(backend);
  if (options.dry_run && (job.calibrates || job.plans())) price_other_efforts(job, rates);
  for (const Step step : working_steps(options.command())) step(job);
  price(job, rates);
  check_memory(job);
  check_disk(job);
  // A dry run has its notes in its result.
  for (const std::string& line : options.dry_run ? Words() : job.notes) note("note: {}", line);
  for (const std::string& line : job.findings.problems) warn("{}", line);
  for (const std::string& line : job.findings.notes) note("note: {}", line);
  if (options.dry_run) return job_result(job);
  if (takes_a_while(job)) note_needs(job.needs);
  run_phases(job, takes_a_while(job));
  return job_result(job);
}

}  // namespace bitsmith

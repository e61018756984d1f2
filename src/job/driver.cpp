#include "job/driver.h"

#include <utility>

#include "base/error.h"
#include "base/log.h"
#include "base/system.h"
#include "base/units.h"
#include "hub/settings.h"
#include "job/agreement.h"
#include "job/reserved_memory.h"
#include "job/results.h"
#include "job/steps/steps.h"
#include "store/shared_state.h"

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

double seconds_of(const JobPhase& phase, const Job& job, MachineRates& rates) {
  // What every rank does for itself, with the exchanges.
  constexpr double kUnshared = 0.1;
  if (!phase.bulk) return rates.seconds(phase.work);
  return rates.bulk_seconds(phase.work) * (kUnshared + (1 - kUnshared) / job.team().size());
}

void price(Job& job, MachineRates& rates) {
  const int64_t opening = MemoryModel(job.files()).opening;
  PhaseCost cost;
  int64_t kept_disk = 0;
  for (JobPhase& phase : job.phases) {
    if (phase.bulk) {
      phase.footprint.least_memory += job.reserved_memory;
      phase.footprint.memory += job.reserved_memory;
      if (job.backend.device() != nullptr) phase.way_out = "pass --device cpu";
    }
    cost = {phase.name, cost.seconds + seconds_of(phase, job, rates),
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
    for (const JobPhase& phase : job.phases) seconds += seconds_of(phase, job, rates);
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
      if (job.team().leads() && !share_a_disk(work, output.path)) require_space(output.path, output.budget_bytes);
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

void choose_device(Job& job) {
  reserve_memory(job);
  if (!job.runs_model()) return;
  job.needs.device = job.backend.team_description();
  job.needs.why_no_gpu = job.backend.why_no_gpu();
  job.needs.ranks = job.team().size();
}

// Null on a rank other than the first.
Json run_on_this_rank(Options& options, Backend& backend) {
  Job job(options, backend);
  fetch(job);
  merge(job);
  if (!options.is(cmd::kEval)) lay_out(job);
  choose_device(job);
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
  if (!options.dry_run) {
    takes_a_while(job) ? note_needs(job.needs) : note_device(job.needs);
    run_phases(job, takes_a_while(job));
  }
  return job.team().leads() ? job_result(job) : Json();
}

}  // namespace

Json run_job(Options& options, Backend& backend) {
  Team& team = backend.team();
  if (team.size() > 1) agree_on_command(options, team);
  if (team.leads()) {
    const Json result = run_on_this_rank(options, backend);
    try {
      from_first_rank(team, result);
    } catch (const Error&) {
      // The output is in place, whatever has become of the others.
    }
    return result;
  }
  try {
    const MutedLog muted;
    return from_first_rank(team, run_on_this_rank(options, backend));
  } catch (const Error& error) {
    fail(error.kind(), "on rank {}: {}", team.rank(), error.what());
  }
}

}  // namespace bitsmith

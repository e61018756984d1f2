#include "base/error.h"
#include "base/log.h"
#include "base/system.h"
#include "base/units.h"
#include "checkpoint/mtp_folder.h"
#include "checkpoint/side_files.h"
#include "checkpoint/vision.h"
#include "corpus/text_reader.h"
#include "job/advance_notes.h"
#include "job/steps/steps.h"
#include "model/mtp_weights.h"
#include "model/peak_activation.h"

namespace bitsmith {

namespace {

// Prose, digits, code and another script, since each can wake channels of its own.
constexpr std::string_view kPeakSearchText =
    "The ferry left at 06:45, and by noon the fog had lifted.\n\ndef mean(xs):\n    return sum(xs) / len(xs)\n\n"
    "Is 17 * 23 = 391? \xE8\xAF\xB7\xE8\xA7\xA3\xE9\x87\x8A\xE3\x80\x82";

// That text, and a user's turn, whose markers often bring the largest values.
std::vector<Sequence> peak_search_sequences(const ModelFiles& source) {
  std::vector<Sequence> sequences;
  try {
    TextReader reader(source.folder(), source.config().vocab);
    sequences.push_back(reader.tokenizer().encode(kPeakSearchText, AddSpecial::kYes));
    sequences.push_back(reader.encode_prompt("Hello"));
  } catch (const Error&) {
    // A vocabulary that is only carried along: any tokens are better than none.
    for (Sequence& tokens = sequences.emplace_back(); std::ssize(tokens) < kPeakSearchTokens;) {
      tokens.push_back(static_cast<Token>(tokens.size() * tokens.size() % source.config().vocab));
    }
  }
  for (Sequence& tokens : sequences) std::erase_if(tokens, [&](Token token) { return token >= source.config().vocab; });
  std::erase(sequences, Sequence());
  return_freed_memory();
  return sequences;
}

// MLX computes in the type of the scales. Where an activation would overflow float16, the source's own gives way to
// bfloat16, and one that was asked for is an error.
void check_float16(Job& job) {
  const PeakActivation peak = find_peak_activation(job.files(), peak_search_sequences(job.files()), job.backend);
  // Other text may go higher, and bfloat16 costs little, so the default leaves more room.
  if (peak.size < kFloat16Max * (job.type ? 0.9F : 0.5F)) return;
  const std::string found = fmt::format("activations reach {:.0f} in layer {}, and float16 overflows past {:.0f}",
                                        peak.size, peak.layer, kFloat16Max);
  if (job.type) fail(ErrorKind::kInput, "--dtype float16: {}, so MLX would print noise; pass --dtype bfloat16", found);
  note("note: {}, so the build is in bfloat16, not in the source's float16", found);
  job.type = DType::kBf16;
}

// Returns the bytes of the vision tower.
int64_t size_outputs(Job& job) {
  Report tower;
  const Blueprint blueprint = make_blueprint(job.recipe, job.files(), job.type);
  if (job.options.keep_vision) add_vision_tower(job.files(), blueprint.type, tower);
  for (Output& output : job.outputs) {
    output.blueprint = blueprint;
    output.limits.other_bytes = tower.bytes;
    output.limits.other_parameters = tower.parameters;
    output.budget_bytes =
        job.plans() ? check_plan(job.files(), job.plan_settings(output)) : blueprint.bytes() + tower.bytes;
  }
  return tower.bytes;
}

void check_names(const Job& job) {
  FileSet names = names_made_from(job.files().folder(), static_cast<bool>(job.options.keep_vision));
  names.insert({kCardName, std::string(kProvenanceName)});
  if (job.options.is(cmd::kBuild)) names.insert(kCardChartName);
  for (const Output& output : job.outputs) {
    if (output.path.empty() || !job.team().leads()) continue;
    check_output_names(output.path, job.inputs, names);
    if (job.options.keep_mtp)
      check_output_names(mtp_folder_of(output.path), job.inputs, {kConfigName, std::string(kShardIndexName)});
  }
}

void add_mtp_phase(Job& job, DType type) {
  const Blueprint head = mtp_blueprint(job.files(), type);
  JobPhase phase = quantizing_phase(job, head);
  const Work each = phase.work;
  for (size_t copy = 1; copy < job.outputs.size(); ++copy) phase.work += each;
  phase.name = "mtp";
  phase.detail = format_size(head.bytes());
  phase.footprint.disk = phase.kept_disk = std::ssize(job.outputs) * job.folder_bytes(head.bytes());
  phase.run = [&job] {
    for (Output& output : job.outputs) {
      output.mtp_head = job.work->step("mtp", job.key(changes::kNothing, dtype_name(output.blueprint.type)));
      write_mtp_head(job.files(), output.blueprint.type, output.mtp_head, job.backend);
    }
  };
  job.phases.push_back(std::move(phase));
}

}  // namespace

void lay_out(Job& job) {
  Options& options = job.options;
  const bool unquantized = (options.is(cmd::kConvert) && !options.quantize) || *options.bits == kUnquantizedBits;
  if (job.files().is_affine() && !unquantized && !options.is(cmd::kPlan)) {
    fail(ErrorKind::kInput, "{} is quantized already; start from the model's own release", *options.source);
  }
  if (options.is(cmd::kBuild) && !options.text_only && has_vision_tower(job.files())) options.keep_vision.set({"true"});
  if (job.plans()) note_streamed_table(job.files());
  const int64_t tower_bytes = size_outputs(job);
  const Blueprint& blueprint = job.outputs.front().blueprint;
  job.calibrates = blueprint.uses(Method::kCalibrated);
  if (!options.is(cmd::kPlan)) {
    check_names(job);
    job.notes = parts_left_out(job);
    job.findings = findings_before_writing(job, blueprint);
  }
  if (options.is(cmd::kBuild) && options.keep_vision) {
    job.notes.push_back(fmt::format("the vision tower is kept, and takes {} of the size; --text-only drops it",
                                    format_size(tower_bytes)));
  }

  JobPhase phase{.activity = "looking for overflows of float16", .way_out = "pass --dtype bfloat16", .run = [&job] {
                   // The weights can show what the headers did not, such as a head that is tied only in name.
                   if (make_blueprint({}, job.files(), job.type).type == DType::kF16) check_float16(job);
                   size_outputs(job);
                   if (!job.plans()) warn_of_lost_grid(job.files(), job.outputs.front().blueprint, job.backend);
                 }};
  if (blueprint.type == DType::kF16) {
    phase.work.products = 2 * kPeakSearchTokens * real(job.files().config().body_multiply_adds());
    phase.footprint.least_memory = phase.footprint.memory = peak_search_memory(job.files(), job.threads());
  }
  job.phases.push_back(std::move(phase));
  if (options.keep_mtp && job.team().leads()) add_mtp_phase(job, blueprint.type);
}

}  // namespace bitsmith

#include "checkpoint/model_writer.h"

#include <map>
#include <mutex>
#include <nlohmann/json.hpp>

#include "base/code_hash.h"
#include "base/error.h"
#include "base/log.h"
#include "base/sha256.h"
#include "checkpoint/layouts.h"
#include "checkpoint/output_config.h"
#include "checkpoint/side_files.h"
#include "checkpoint/vision.h"
#include "format/shard_set.h"
#include "quant/error_sums.h"
#include "store/model_identity.h"

namespace bitsmith {

namespace {

constexpr int kResumeVersion = 1;

std::string work_fingerprint(const ModelFiles& source, const Blueprint& blueprint, const WriterOptions& options) {
  Sha256 hash;
  hash.add(fmt::format("{} {} {} {}\n", code_hash(), model_identity(source.folder()), options.keep_vision,
                       options.fingerprint));
  for (const TensorChoice& choice : blueprint.tensors) {
    const AffineSpec spec = choice.spec.value_or(AffineSpec{0, 0});
    hash.add(fmt::format("{} {} {} {} {}\n", spec.bits, spec.group, choice.copies(), method_name(choice.method),
                         dtype_name(choice.type)));
  }
  return hash.finish();
}

}  // namespace

struct ModelWriter::State {
  struct Part {
    int64_t rows = 0;
    ErrorSums sums;
  };
  struct Record {
    const TensorChoice* choice = nullptr;
    std::map<int64_t, Part> parts;  // by first row, so that their total does not depend on the threads
    std::optional<ErrorSums> committed;
  };

  State(const ModelFiles& files, const Blueprint& plan, OutputFolder& output, const WriterOptions& options)
      : source(files),
        blueprint(plan),
        keep_vision(options.keep_vision),
        side_files(source.folder()),
        config(mlx_config(source.config_json(), blueprint, side_files.boundaries(), keep_vision)),
        tower(keep_vision ? vision_layout(source, blueprint.type) : std::vector<TensorLayout>()),
        fingerprint(work_fingerprint(source, blueprint, options)),
        folder(output) {
    for (const TensorChoice& choice : blueprint.tensors) records[choice.tensor.name].choice = &choice;
    std::vector<TensorLayout> layout = mlx_layout(blueprint);
    layout.insert(layout.end(), tower.begin(), tower.end());
    const bool saved = load_progress();
    finished = folder.finish_earlier_run(fingerprint);
    if (finished) return;
    if (saved && shards.emplace(folder.work(), layout, ShardOptions{.keep_contents = true}).kept_contents()) {
      note("resuming the work saved in {}", folder.work().string());
      return;
    }
    for (auto& [name, record] : records) record.committed.reset();
    shards.reset();
    folder.clear();
    int64_t bytes = 0;
    for (const TensorLayout& tensor : layout) bytes += tensor.bytes();
    folder.require_space(bytes);
    shards.emplace(folder.work(), layout, ShardOptions{});
    fs::create_directory(folder.scratch());
    save_progress();
  }

  fs::path progress_path() const { return folder.scratch() / "writer.json"; }

  // Anything unexpected in the file only means that the work starts again.
  bool load_progress() {
    if (!fs::exists(progress_path())) return false;
    try {
      const SortedJson saved = read_sorted_json(progress_path());
      if (saved.at("version") != kResumeVersion || saved.at("fingerprint") != fingerprint) return false;
      for (const auto& item : saved.at("tensors").items()) {
        records.at(item.key()).committed = {item.value().at(0).get<double>(), item.value().at(1).get<double>()};
      }
      return true;
    } catch (const std::exception&) {
      return false;
    }
  }

  void save_progress() const {
    SortedJson saved;
    saved["version"] = kResumeVersion;
    saved["fingerprint"] = fingerprint;
    SortedJson& tensors = saved["tensors"] = SortedJson::object();
    for (const auto& [name, record] : records) {
      if (record.committed) tensors[name] = std::array{record.committed->error, record.committed->energy};
    }
    write_file(progress_path(), saved.dump());
  }

  void add_part(const TensorInfo& tensor, int64_t row, const Part& part) {
    const std::scoped_lock lock(mutex);
    records.at(tensor.name).parts[row] = part;
  }

  [[noreturn]] void refuse_values(const TensorInfo& tensor, int64_t expert) const {
    refuse_non_finite(source.stored_name(tensor, expert), blueprint.type);
  }

  const ModelFiles& source;
  const Blueprint& blueprint;
  bool keep_vision;
  // These are made first, so that a source that cannot be converted fails before any work.
  SideFiles side_files;
  Json config;
  std::vector<TensorLayout> tower;
  std::string fingerprint;
  OutputFolder& folder;
  bool finished = false;
  std::optional<ShardWriter> shards;
  std::mutex mutex;
  std::map<std::string, Record> records;
};

ModelWriter::ModelWriter(const ModelFiles& source, const Blueprint& blueprint, OutputFolder& folder,
                         const WriterOptions& options)
    : state_(std::make_unique<State>(source, blueprint, folder, options)) {}
ModelWriter::~ModelWriter() = default;

const ModelFiles& ModelWriter::source() const { return state_->source; }
const Blueprint& ModelWriter::blueprint() const { return state_->blueprint; }
fs::path ModelWriter::scratch_folder() const { return state_->folder.scratch(); }
bool ModelWriter::is_finished() const { return state_->finished; }

void ModelWriter::write(const TensorInfo& tensor, int64_t expert, int64_t first_row, const Quantized& part) {
  const TensorChoice& choice = *state_->records.at(tensor.name).choice;
  BITSMITH_CHECK(choice.spec == part.matrix.spec && choice.type == part.matrix.scale_type);
  if (!part.sums.finite()) state_->refuse_values(tensor, expert);
  const int64_t row = expert * tensor.rows + first_row;
  for (const std::string& module : module_names(choice)) write_affine_rows(*state_->shards, module, row, part.matrix);
  state_->add_part(tensor, row, {part.matrix.rows, part.sums});
}

void ModelWriter::write(const TensorInfo& tensor, int64_t expert, int64_t first_row, ConstRows values) {
  const TensorChoice& choice = *state_->records.at(tensor.name).choice;
  BITSMITH_CHECK(!choice.spec && values.cols == tensor.cols);
  const int64_t row = expert * tensor.rows + first_row;
  if (!write_dense_rows(*state_->shards, mlx_stored_name(tensor), row, values, choice.type)) {
    state_->refuse_values(tensor, expert);
  }
  state_->add_part(tensor, row, {values.rows, rounding_error(values, choice.type)});
}

void ModelWriter::copy(const TensorInfo& tensor, int64_t expert, int64_t first_row, const MatrixView& stored,
                       ConstRows values) {
  const ErrorSums sums = compare_rows(values, values);
  if (!sums.finite()) state_->refuse_values(tensor, expert);
  const int64_t row = expert * tensor.rows + first_row;
  write_mxfp4_rows(*state_->shards, tensor, row, stored);
  state_->add_part(tensor, row, {stored.rows, sums});
}

void ModelWriter::commit() {
  state_->folder.inputs().check_unchanged();
  state_->shards->sync();
  for (auto& [name, record] : state_->records) {
    State::Part whole;
    for (const auto& [row, part] : record.parts) {
      whole.rows += part.rows;
      whole.sums += part.sums;
    }
    if (whole.rows != record.choice->tensor.count * record.choice->tensor.rows) continue;
    record.committed = whole.sums;
    record.parts.clear();
  }
  state_->save_progress();
  state_->folder.keep_on_failure();
}

bool ModelWriter::is_committed(const TensorInfo& tensor) const {
  return state_->records.at(tensor.name).committed.has_value();
}

ErrorSums ModelWriter::error_sums(const TensorInfo& tensor) const {
  return state_->records.at(tensor.name).committed.value_or(ErrorSums{});
}

void ModelWriter::finish(Json provenance, const std::string& readme) {
  State& state = *state_;
  for (const auto& [name, record] : state.records) BITSMITH_CHECK(record.committed.has_value());
  const fs::path& work = state.folder.work();
  if (state.keep_vision) write_vision_tower(state.source, state.blueprint.type, *state.shards);
  int64_t parameters = state.blueprint.parameters();
  for (const TensorLayout& tensor : state.tower) parameters += tensor.elements();
  state.shards->sync();
  state.shards->write_index(parameters);
  state.shards.reset();

  state.side_files.write(work, state.keep_vision);
  if (!readme.empty()) write_file(work / kCardName, readme);
  write_json(work / kConfigName, state.config);
  FileSet files = staged_files(work);
  files.emplace(kProvenanceName);
  provenance["files"] = files;
  write_json(work / kProvenanceName, provenance);
  state.folder.commit();
}

}  // namespace bitsmith

#pragma once

#include <map>
#include <mutex>
#include <nlohmann/json.hpp>

#include "checkpoint/side_files.h"
#include "format/shard_writer.h"
#include "quant/quantizer.h"
#include "recipe/blueprint.h"
#include "store/step_folder.h"

namespace bitsmith {

// Writes an MLX checkpoint in a step's folder, and goes on from what an earlier run committed there.
// The source and the blueprint must outlive it. The write functions are safe from any thread.
class ModelWriter {
 public:
  ModelWriter(const ModelFiles& source, const Blueprint& blueprint, StepFolder folder, bool keep_vision = false);

  const ModelFiles& source() const { return source_; }
  const Blueprint& blueprint() const { return blueprint_; }
  // Whether it found the work of an earlier run.
  bool resumed() const { return resumed_; }

  // Rows first_row… of one expert (0 for a plain matrix), in the blueprint's format. `part.sums` goes to the report,
  // so it compares with the source's own weights; sums that are not finite are an error that names the tensor.
  void write(const TensorInfo& tensor, int64_t expert, int64_t first_row, const Quantized& part);
  // The same for an unquantized tensor; a vector is one row, and norms are as MLX stores them. The values are rounded
  // to the blueprint's type, and any that is not finite is an error.
  void write(const TensorInfo& tensor, int64_t expert, int64_t first_row, ConstRows values);
  // The same for rows that the source has in their final form, as MXFP4 or floats. `values` are what they stand for.
  void copy(const TensorInfo& tensor, int64_t expert, int64_t first_row, const MatrixView& stored, ConstRows values);

  // Puts everything on disk, so that each tensor that is whole by now survives a kill.
  void commit();
  // Whether this run or an earlier one committed the tensor. It may still be written again, to the same bytes.
  bool is_committed(const TensorInfo& tensor) const { return tensors_.at(tensor.name).committed.has_value(); }
  // Of a committed tensor.
  ErrorSums error_sums(const TensorInfo& tensor) const { return tensors_.at(tensor.name).committed.value(); }
  // The caller's own, saved with each commit.
  Json& notes() { return state_["notes"]; }

  // Once every tensor is committed: adds the vision tower, the index, the config and the tokenizer's files.
  void finish();

 private:
  struct Part {
    int64_t rows = 0;
    ErrorSums sums;
  };
  struct Written {
    const TensorChoice* choice = nullptr;
    std::map<int64_t, Part> parts;  // by first row, so that their total does not depend on the threads
    std::optional<ErrorSums> committed;
  };

  void add_part(const TensorInfo& tensor, int64_t expert, int64_t first_row, const Part& part);
  void add_checksum(const ShardWriter::Place& place);

  const ModelFiles& source_;
  const Blueprint& blueprint_;
  StepFolder folder_;
  bool keep_vision_;
  // These are made first, so that a source that cannot be converted fails before any work.
  SideFiles side_files_;
  Json config_;
  std::vector<TensorLayout> tower_;
  Json state_;
  bool resumed_;
  std::optional<ShardWriter> shards_;
  std::mutex mutex_;
  std::map<std::string, Written> tensors_;
};

}  // namespace bitsmith

#pragma once

#include <memory>
#include <string>

#include "checkpoint/output_folder.h"
#include "recipe/blueprint.h"

namespace bitsmith {

struct WriterOptions {
  bool keep_vision = false;
  // Whatever else decides the bytes, such as a hash of the calibration tokens. The source's files, the blueprint
  // and the program's code are covered already.
  std::string fingerprint;
};

// Writes an MLX checkpoint in a work folder, and resumes an earlier run that had the same fingerprint.
// The source, the blueprint and the folder must outlive it. The write functions are safe from any thread.
class ModelWriter {
 public:
  ModelWriter(const ModelFiles& source, const Blueprint& blueprint, OutputFolder& folder,
              const WriterOptions& options = {});
  ~ModelWriter();
  ModelWriter(const ModelWriter&) = delete;
  ModelWriter& operator=(const ModelWriter&) = delete;

  const ModelFiles& source() const;
  const Blueprint& blueprint() const;

  // Whether an earlier run had finished, and only its model's move into place was left. Nothing is to be written then.
  bool is_finished() const;

  // Rows first_row… of one expert (0 for a plain matrix), in the blueprint's format. `part.sums` goes to the report,
  // so it compares with the source's own weights; sums that are not finite are an error that names the tensor.
  void write(const TensorInfo& tensor, int64_t expert, int64_t first_row, const Quantized& part);
  // The same for an unquantized tensor; a vector is one row, and norms are as MLX stores them. The values are rounded
  // to the blueprint's type, and any that is not finite is an error.
  void write(const TensorInfo& tensor, int64_t expert, int64_t first_row, ConstRows values);
  // The same for a tensor that is copied: `stored` are the rows in the source, and `values` what they stand for.
  void copy(const TensorInfo& tensor, int64_t expert, int64_t first_row, const MatrixView& stored, ConstRows values);

  // Puts everything on disk, so that each tensor that is whole by now survives a kill.
  void commit();
  // Whether this run or an earlier one committed the tensor. It may still be written again.
  bool is_committed(const TensorInfo& tensor) const;
  // Of a committed tensor.
  ErrorSums error_sums(const TensorInfo& tensor) const;
  // For the caller's own files. It survives a kill, and goes when the model is finished or the work is stale.
  fs::path scratch_folder() const;

  // Once every tensor is committed: writes the config, tokenizer files, index, README.md (unless empty) and
  // bitsmith.json (`provenance` and the list of files), and moves the model into place.
  void finish(Json provenance, const std::string& readme = {});

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace bitsmith

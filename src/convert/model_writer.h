#pragma once

#include <memory>
#include <span>
#include <string>
#include <vector>

#include "convert/blueprint.h"

namespace bitsmith {

struct WriterOptions {
  bool overwrite = false;
  bool keep_vision = false;
  // Whatever else decides the bytes, such as a hash of the calibration tokens. The source's files, the blueprint
  // and the program's version are covered already.
  std::string fingerprint;
};

// Writes an MLX checkpoint in a work folder, and resumes an earlier run that had the same fingerprint.
// The source and the blueprint must outlive it. The write functions are safe from any thread.
class ModelWriter {
 public:
  ModelWriter(const ModelFiles& source, const Blueprint& blueprint, const fs::path& output,
              const WriterOptions& options = {});
  ~ModelWriter();
  ModelWriter(const ModelWriter&) = delete;
  ModelWriter& operator=(const ModelWriter&) = delete;

  const ModelFiles& source() const;
  const Blueprint& blueprint() const;

  // Rows first_row… of one expert (0 for a plain matrix), in the blueprint's format. `part.sums` goes to the report,
  // so it compares with the source's own weights; sums that are not finite are an error that names the tensor.
  void write(const TensorInfo& tensor, int64_t expert, int64_t first_row, const Quantized& part);
  // The same for an unquantized tensor; a vector is one row, and norms are gains. The values are rounded to the
  // blueprint's type, and any that is not finite is an error.
  void write(const TensorInfo& tensor, int64_t expert, int64_t first_row, ConstRows values);

  // What has been written, as ModelFiles would give it. The views are of mapped files, and live until finish().
  std::vector<MatrixView> matrices(const TensorInfo& tensor) const;
  std::vector<float> values(const TensorInfo& tensor) const;
  // Over all that was written of the tensor, in this run or in the finished layers of an earlier one.
  ErrorSums error_sums(const TensorInfo& tensor) const;

  // Records that every tensor of a layer, or of kOutsideLayers, is on disk. Layers may come in any order.
  // `notes` is any text that the caller wants back after a resume.
  void finish_layer(int layer, const std::string& notes = {});
  bool is_finished(int layer) const;
  std::string layer_notes(int layer) const;
  // For the caller's own files. It survives a kill, and goes when the model is finished or the work is stale.
  fs::path scratch_folder() const;

  // Once every layer is finished: writes the config, tokenizer files, index, bitsmith.json (`provenance`) and
  // README.md (unless empty), and moves the model into place.
  void finish(const Json& provenance, const std::string& readme = {});
  // Forgets the work, when running again could not succeed.
  void discard();

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace bitsmith

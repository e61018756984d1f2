#pragma once

#include <memory>
#include <string>

#include "model/model_files.h"
#include "text/tokenizer.h"

// Opens the models that are compared with a teacher, whatever tool made them.
namespace bitsmith {

struct NamedModel {
  std::string name;  // as the user gave it
  fs::path path;     // a folder, or a GGUF file
  // In place of a path: MLX affine weights that are made in memory as they are read.
  std::shared_ptr<const TensorSource> made = {};
  std::string identity = {};  // all that decides its weights; by default, its folder's
};

// It is an error if its token ids mean something else than the teacher's. Its vocabulary is the teacher's, except that
// a GGUF file may lack spare rows at the end.
std::unique_ptr<TensorSource> open_scored_model(const NamedModel& model, const std::string& teacher_name,
                                                const ModelFiles& teacher, const Tokenizer& tokenizer);

// "BF16", "FP8", "MLX affine", "MLX affine+mxfp4", "GGUF Q4_K+Q6_K" and so on.
std::string format_name(const TensorSource& model);

}  // namespace bitsmith

#pragma once

#include "backend/backend.h"
#include "model/model_files.h"

namespace bitsmith {

// Writes a BF16 Hugging Face checkpoint; each weight is rounded once, to nearest even. An FP8 model keeps all its
// tensors and their names. An MLX model gets the source's names, shapes and norms back, and loses any vision tower.
void dequantize_model(const ModelFiles& model, const fs::path& output, bool overwrite, Backend& backend);

}  // namespace bitsmith

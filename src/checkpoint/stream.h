#pragma once

#include "backend/backend.h"
#include "base/progress.h"
#include "checkpoint/model_writer.h"

// Quantizing without calibration, a tile at a time, so that memory does not grow with the model.
namespace bitsmith {

// Writes one tensor of any kind as the blueprint says, on all threads; kCalibrated is taken as kSearch.
// `progress`, if given, advances by the tensor's parameters.
void write_tensor(const TensorChoice& choice, ModelWriter& writer, Backend& backend, Progress* progress = nullptr);

// Writes every tensor that the writer lacks, and commits after each layer.
void write_all_tensors(ModelWriter& writer, Backend& backend);

// The peak resident set of write_all_tensors, erring on the high side.
int64_t estimate_stream_memory(const ModelFiles& source, int threads);

}  // namespace bitsmith

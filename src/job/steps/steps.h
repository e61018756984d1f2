#pragma once

#include "job/job.h"

namespace bitsmith {

// A step reads only headers and small files, refuses what it can, and adds its phases to the job. The driver runs them
// once all are priced, so a step sees what earlier steps knew from headers, and a phase what earlier phases made.
using Step = void (*)(Job&);

// Opens the models that the job reads, and downloads those on the hub.
void fetch(Job& job);
// Puts the user's changes over the source.
void merge(Job& job);
// Settles what the outputs hold and in which type, and writes any MTP head.
void lay_out(Job& job);
// Reads or writes the text to calibrate, measure and evaluate on.
void get_text(Job& job);
// Measures the tensors' sensitivity, and plans each size.
void measure(Job& job);
// Quantizes the weights, with or without calibration.
void fit(Job& job);
// Evaluates the outputs, mlx-lm's builds and other models against the source.
void score(Job& job);
// Writes the cards, or the recipe and the chart. It alone touches an output.
void publish(Job& job);

// Quantizing these tensors without calibration, with no disk and nothing to run.
JobPhase quantizing_phase(const Job& job, const Blueprint& blueprint);
// The share of a tensor's matrices that at least one of the tokens passes.
double share_reached(const TensorInfo& tensor, int64_t tokens);
double parameter_count(const ModelFiles& model);

}  // namespace bitsmith

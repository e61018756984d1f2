#pragma once

#include <optional>
#include <string>
#include <vector>

#include "backend/backend.h"
#include "recipe/blueprint.h"
#include "report/needs.h"

namespace bitsmith {

class ModelWriter;

// The parameters that share one stored form.
struct WidthShare {
  int bits = 0, group_size = 0;  // a group size of 0: not affine
  int64_t parameters = 0;
};

struct ClassReport {
  TensorClass tensor_class = TensorClass::kUnquantized;
  std::vector<WidthShare> widths;  // the commonest first
  int64_t parameters = 0, bytes = 0;
  std::optional<double> relative_rms;
  std::optional<Method> method;  // known only while quantizing, and only if the class has just one
};

struct Report {
  int64_t bytes = 0, tensors = 0, parameters = 0;   // tensor data as stored, a kept vision tower included
  int64_t vision_bytes = 0, vision_parameters = 0;  // the tower's share of those
  std::vector<ClassReport> classes;                 // those that the model has
  std::vector<std::string> problems;                // what the folder check found
  std::vector<std::string> notes;                   // limits of loaders that are no fault of the folder
  std::optional<Needs> needs;                       // in a dry run
  std::vector<int64_t> unreached_experts;           // by layer, after calibrating a model with experts

  double bits_per_weight() const { return 8 * static_cast<double>(bytes) / static_cast<double>(parameters); }
  double text_bits_per_weight() const {
    return 8 * static_cast<double>(bytes - vision_bytes) / static_cast<double>(parameters - vision_parameters);
  }
};

// What the blueprint will give. With a writer that has committed every tensor, the errors too.
Report report_blueprint(const Blueprint& blueprint, const ModelWriter* writer = nullptr);
// Counts the source's vision tower in, as --keep-vision stores it.
void add_vision_tower(const ModelFiles& source, DType type, Report& report);
// Any model on disk. Errors are measured against `source` if it is given.
Report report_model(const ModelFiles& model, const ModelFiles* source, Backend& backend);

Json report_json(const Report& report);
// The table for a terminal.
std::string format_report(const Report& report);
// "4/64", "16", or "4/64 (90%), 6/32 (10%)".
std::string format_widths(const ClassReport& entry);

}  // namespace bitsmith

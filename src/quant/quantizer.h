#pragma once

#include <cmath>
#include <optional>
#include <span>
#include <string_view>

#include "base/isa.h"
#include "base/rows.h"
#include "format/affine.h"

// Quantizers that treat each row by itself, so any tiling of the rows gives the same bytes.
namespace bitsmith {

enum class Method {
  kRtn,         // MLX's own rounding
  kClip,        // the best of 16 narrower ranges, each rounded as by kRtn
  kSearch,      // scale and bias fitted together; a row that lies on a grid stays on it
  kCalibrated,  // kSearch inside GPTQ, on the inputs of calibration text
};
inline constexpr Method kAllMethods[] = {Method::kRtn, Method::kClip, Method::kSearch, Method::kCalibrated};

// rtn, clip, search or calibrated.
std::string_view method_name(Method method);
std::optional<Method> parse_method(std::string_view name);

// Σ (w − ŵ)² and Σ w², with ŵ = scale · code + bias in float32.
struct ErrorSums {
  double error = 0, energy = 0;

  ErrorSums& operator+=(const ErrorSums& other) {
    error += other.error;
    energy += other.energy;
    return *this;
  }
  double relative_rms() const { return energy > 0 ? std::sqrt(error / energy) : 0; }
  // False if a weight was NaN or infinite, or too large for the scale type. The matrix is then meaningless.
  bool finite() const { return std::isfinite(error) && std::isfinite(energy); }
};

struct Quantized {
  AffineMatrix matrix;
  ErrorSums sums;  // never weighted by column

  void carry(Parcel& parcel) {
    matrix.carry(parcel);
    parcel.value(sums);
  }
};

// Runs on the calling thread. weights.cols is a multiple of spec.group; scale_type is BF16, F16 or F32.
// `column_weights`, if given, holds each input's positive share of the squared error; only kSearch reads it.
// kCalibrated has no inputs to look at here, and is kSearch. To match mx.quantize, pass weights that
// scale_type holds exactly.
Quantized quantize_matrix(ConstRows weights, AffineSpec spec, DType scale_type, Method method,
                          std::span<const float> column_weights = {}, Isa isa = active_isa());

}  // namespace bitsmith

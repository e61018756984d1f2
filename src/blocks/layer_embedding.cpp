#include "blocks/layer_embedding.h"

#include <cmath>

#include "base/error.h"

namespace bitsmith {

// The projection is small beside the table and feeds every layer, so recipes leave it alone.
LayerEmbeddings::LayerEmbeddings(Layer& outer, const Options& options)
    : width_(options.width),
      table_(outer.declare_inner("embed_tokens_per_layer", TensorClass::kEmbeddings, options.vocab,
                                 options.layers * options.width)),
      projection_(
          outer.declare_input("per_layer_model_projection", TensorClass::kUnquantized, options.layers * options.width)),
      norm_(outer, "per_layer_projection_norm", options.width, options.norm) {}

void LayerEmbeddings::forward(const Tensors& tensors, std::span<const Token> tokens, ConstRows embedded,
                              const Pass& pass) const {
  Backend& backend = pass.backend;
  const MatrixView& table = tensors.matrix(table_);
  BITSMITH_CHECK(pass.carried.rows == embedded.rows);
  const Rows out = pass.carried.slice_cols(0, table.cols);
  pass.project(Operation::kMlp, embedded, {{&tensors.matrix(projection_), out}});
  const Timed timed(pass.profile, Operation::kOther);
  backend.scale(out, 1 / std::sqrt(static_cast<float>(embedded.cols)));
  norm_.forward(tensors, out, out, backend);
  const Rows own = pass.scratch.inner[0].resize(1, table.cols);
  for (int64_t row = 0; row < out.rows; ++row) {
    backend.decode(table, tokens[row], own);
    backend.scale(own, std::sqrt(static_cast<float>(width_)));
    backend.add(own, out.slice_rows(row, 1));
  }
  backend.scale(out, std::sqrt(0.5F));
}

LayerEmbeddingGate::LayerEmbeddingGate(Layer& layer, const std::string& path, const Options& options)
    : width_(options.width), column_(layer.index * options.width) {
  input_projections_ = {layer.declare_input(path + "_input_gate", TensorClass::kMlp, width_)};
  output_projection_ = layer.declare_output(path + "_projection", TensorClass::kMlp, width_);
}

void LayerEmbeddingGate::forward(const Tensors& tensors, ConstRows x, Rows y, const Pass& pass) const {
  BITSMITH_CHECK(pass.carried.rows == x.rows);
  const Product gate = product_into(pass.scratch.wide[0], tensors.matrix(input_projections_[0]), x);
  pass.project(Operation::kMlp, x, {gate});
  pass.backend.glu(Nonlinearity::kGeluTanh, gate.y, pass.carried.slice_cols(column_, width_));
  finish(Operation::kMlp, tensors, gate.y, y, pass);
}

}  // namespace bitsmith

#include "blocks/ngram_embedding.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "base/error.h"

namespace bitsmith {

NgramEmbedding::NgramEmbedding(Layer& layer, const std::string& path, const Options& options)
    : options_(options), width_(options.streams * layer.hidden), table_(layer, path + ".ple_embedding", options.table) {
  key_ = layer.declare_inner(path + ".key_proj", TensorClass::kAttention, width_, options.table.width);
  value_ = layer.declare_output(path + ".value_proj", TensorClass::kAttention, options.table.width);
  inner_ = {key_, value_};
  conv_ = layer.declare_convolution(path + ".conv1d", width_, options.taps);
  NormOptions each_stream = options.norm;
  each_stream.groups = options.streams;
  key_norm_ = Norm(layer, path + ".norm_key", width_, each_stream);
  query_norm_ = Norm(layer, path + ".norm_query", width_, each_stream);
  conv_norm_ = Norm(layer, path + ".norm_conv", width_, each_stream);
}

void NgramEmbedding::forward(const Tensors& tensors, ConstRows x, Rows y, const Pass& pass) const {
  BITSMITH_CHECK(pass.carried.rows == x.rows);
  Workspace& scratch = pass.scratch;
  const Rows tokens = scratch.narrow[0].resize(x.rows, table_.token_columns());
  const Rows embedded = scratch.inner[0].resize(x.rows, options_.table.width);
  {
    const Timed timed(pass.profile, Operation::kOther);
    for (int64_t row = 0; row < x.rows; ++row) std::ranges::fill(tokens.row(row), pass.carried[row][0] + 1);
    table_.look_up(tensors, tokens, embedded, pass);
  }
  if (!pass.shows(key_, embedded) || !pass.shows(value_, embedded)) return;
  const Product keys = product_into(scratch.wide[0], tensors.matrix(key_), x);
  const Product values = product_into(scratch.projected, tensors.matrix(value_), x);
  pass.project(Operation::kOther, embedded, {keys, values});
  const Timed timed(pass.profile, Operation::kOther);
  gate(tensors, x, keys.y, values.y, pass);
  pass.backend.add(keys.y, y);
  conv_norm_.forward(tensors, keys.y, keys.y, pass.backend);
  pass.keep_drafted(options_.table.state, {tokens, keys.y});
  const Rows convolved = scratch.wide[1].resize(x.rows, width_);
  CausalConvolution{options_.table.state}.forward(dilated_taps(tensors, pass), keys.y, convolved, pass);
  pass.backend.glu(Nonlinearity::kSilu, convolved, {});
  pass.backend.add(convolved, y);
}

void NgramEmbedding::gate(const Tensors& tensors, ConstRows x, Rows keys, ConstRows values, const Pass& pass) const {
  constexpr double kLeastAgreement = 1e-6;
  const Rows queries = pass.scratch.wide[1].resize(x.rows, width_);
  key_norm_.forward(tensors, keys, keys, pass.backend);
  query_norm_.forward(tensors, x, queries, pass.backend);
  pass.backend.multiply(queries, keys);
  const Rows streams = by_head(keys, options_.streams);
  pass.backend.pool().for_each_row(streams.rows, streams.cols, [&](int64_t row) {
    const std::span<float> stream = streams.row(row);
    const double agreement =
        std::accumulate(stream.begin(), stream.end(), 0.0) / std::sqrt(static_cast<double>(streams.cols));
    const double root = std::copysign(std::sqrt(std::max(std::abs(agreement), kLeastAgreement)), agreement);
    const auto share = static_cast<float>(1 / (1 + std::exp(-root)));
    std::ranges::transform(values.row(row / options_.streams), stream.begin(),
                           [&](float value) { return share * value; });
  });
}

ConstRows NgramEmbedding::dilated_taps(const Tensors& tensors, const Pass& pass) const {
  const Rows taps = pass.scratch.mixed.resize(reach(), width_);
  pass.backend.fill(taps, 0);
  pass.backend.copy({tensors.values(conv_).data(), options_.taps, width_},
                    {taps.data, options_.taps, width_, options_.table.longest * width_});
  return taps;
}

void NgramEmbedding::accept(const Tensors& tensors, const AcceptedDrafts& drafts, const Pass& pass) const {
  table_.accept(drafts, pass);
  CausalConvolution{options_.table.state}.accept(dilated_taps(tensors, pass), drafts, table_.token_columns(),
                                                 pass.scratch.wide[1].resize(drafts.count, width_), pass);
}

}  // namespace bitsmith

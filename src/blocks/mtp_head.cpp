#include "blocks/mtp_head.h"

namespace bitsmith {

namespace {

struct StopAtOutput : Observer {
  bool on_output_projection(ConstRows) override { return false; }
};

}  // namespace

MtpHead::MtpHead(int64_t hidden, int layers, NormOptions norm)
    : outer{kOutsideLayers, hidden},
      layer{layers, hidden},
      embedding_norm(outer.norm("pre_fc_norm_embedding", norm)),
      hidden_norm(outer.norm("pre_fc_norm_hidden", norm)),
      final_norm(outer.norm("norm", norm)),
      join(outer.declare_output("fc", TensorClass::kAttention, 2 * hidden)) {}

std::vector<TensorInfo> MtpHead::tensors() const {
  std::vector<TensorInfo> all = outer.tensors;
  for (TensorInfo& tensor : all) tensor.name = tensor.role;
  for (TensorInfo tensor : layer.tensors) {
    tensor.layer = 0;
    tensor.name = "layers.0." + tensor.role;
    all.push_back(std::move(tensor));
  }
  return all;
}

void MtpHead::forward(const Tensors& outer_tensors, const Tensors& layer_tensors, ConstRows hidden, Rows embedded,
                      bool keys_only, Pass pass) const {
  const Rows both = pass.scratch.inner[0].resize(hidden.rows, 2 * hidden.cols);
  embedding_norm.forward(outer_tensors, embedded, both.slice_cols(0, hidden.cols), pass.backend);
  hidden_norm.forward(outer_tensors, hidden, both.slice_cols(hidden.cols, hidden.cols), pass.backend);
  pass.project(Operation::kOther, both, {{&outer_tensors.matrix(join), embedded}});
  if (keys_only) {
    StopAtOutput stop;
    pass.observer = &stop;
    return layer.branches.front().forward(layer_tensors, embedded, pass);
  }
  for (const Branch& branch : layer.branches) branch.forward(layer_tensors, embedded, pass);
  final_norm.forward(outer_tensors, embedded, embedded, pass.backend);
}

}  // namespace bitsmith
